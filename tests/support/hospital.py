"""A real site with its own file, and a coordinator that asks for whatever it likes."""

import tomli_w

from client_app.gate.gate import Gate
from client_app.gate.site_file import load_site_file
from fedloom.messages import Instructions, Request, wire
from fedloom.methods.catalog import METHODS
from fedloom_api.provisioning.site_kit import key_pair
from tasks.models.hub import find_model
from tasks.registry import build_task
from tests.support import tiny
from tests.support.privacy import PRIVATE, ledger_of

ROWS = [row | {"patient": f"p{number // 6}"} for number, row in enumerate(tiny.rows())]


class Hospital:
    def __init__(self, folder, recipe, model, rows=ROWS):
        self.folder, self._recipe, self._model = folder, recipe, model
        self.start = build_task(recipe()).initial_weights(0)
        tiny.save_rows(folder / "rows.jsonl", rows)
        (folder / "state").mkdir()
        self.receipt = ""  # as the coordinator holds it
        key_pair(folder)
        self.offer()

    def offer(self, *terms, data="", more="", **allow):
        """`data` is added to the data set's table, and `more` to the file. `allow` has limits."""
        allow = {"min_rows": 1, "methods": list(METHODS), "models": [str(self._model)]} | allow
        allow.setdefault("plain_updates", True)
        stated = {key: value for key, value in allow.items() if value is not None}
        lines = ['name = "north"', 'coordinator = "localhost:9443"']
        lines += ["[data.default]", 'path = "rows.jsonl"', data, "[data.default.privacy]", *terms]
        text = "\n".join([*lines, more, tomli_w.dumps({"allow": stated})])
        (self.folder / "site.toml").write_text(text)
        self.restart()

    def restart(self):
        self._gate = Gate.of_site(load_site_file(self.folder))

    def request(self, *overrides, private=True, **fields):
        recipe = self._recipe(*(PRIVATE if private else ()), *overrides).for_sites()
        usual = {"job": "job-1", "site": "north", "stage": "train", "round": 1, "action": "train"}
        usual |= {"options": {"check": False}, "model": find_model(str(self._model)).digests()}
        return Request(Instructions(recipe=recipe, **usual | fields), self.start)

    def send(self, request):
        content = wire.pack_request(request)
        wire.attach_receipt(content, self.receipt)
        answer = self._gate.answer(content)
        self.receipt = wire.receipt_in(answer) or self.receipt
        return wire.unpack_reply(answer)

    def ask(self, *overrides, **fields):
        return self.send(self.request(*overrides, **fields)).report

    @property
    def charged(self):
        return [event.purpose for event in ledger_of(self.folder / "state")]
