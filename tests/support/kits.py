"""Provisions a federation whose sites each hold one language of the tiny rows."""

import json
import tomllib
from pathlib import Path

import tomli_w

from fedloom_cli.main import main
from tests.support import tiny

LANGUAGES = {"north": "de", "south": "es", "west": "en"}


class Kits:
    def __init__(self, folder, model, rows=None, languages=LANGUAGES, masked=False, **coordinator):
        self.folder, self.model, self.sites = folder, model, list(languages)
        self.out, self.data = folder / "kits", folder / "data"
        self.coordinator = self.out / "coordinator"
        self.operator = self.out / "operators" / "operator"
        self.model_name = Path(model).name if Path(model).is_absolute() else model
        self.federation = {
            "name": "test",
            "models": [self.model_name],
            "coordinator": {"names": ["127.0.0.1"], "bind": "127.0.0.1"} | coordinator,
            "sites": {site: {} for site in languages},
            "plain_updates": not masked,
        }
        self.data.mkdir(parents=True)
        assert self.provision() == 0
        for site, language in languages.items():
            own = [row for row in rows or tiny.rows() if row["lang"] == language]
            self.furnish(site, tiny.save_rows(self.data / f"{site}.jsonl", own))

    def provision(self, *options):
        path = self.folder / "federation.toml"
        path.write_text(tomli_w.dumps(self.federation))
        status = main(["provision", str(path), f"--out={self.out}", *options])
        if self.federation["plain_updates"]:  # so that its jobs are plain by default
            (self.coordinator / "roster.signed").unlink(missing_ok=True)
        return status

    def site(self, name):
        return self.out / "sites" / name

    def furnish(self, site, rows):
        folders = {self.model_name: str(self.model)} if Path(self.model).is_absolute() else {}
        allowed = tomllib.loads((self.site(site) / "site.toml").read_text())["allow"]
        self.edit(site, data={"default": {"path": str(rows)}}, model_folders=folders, threads=1)
        self.edit(site, allow=allowed | {"min_rows": 1})  # the tiny recipes' batches are smaller

    def edit(self, site, **changes):
        """Returns the values that undo the changes."""
        path = self.site(site) / "site.toml"
        settings = tomllib.loads(path.read_text())
        if "allow" in changes and self.federation["plain_updates"]:
            changes["allow"] = {"plain_updates": True} | changes["allow"]
        path.with_suffix(".new").write_text(tomli_w.dumps(settings | changes))
        path.with_suffix(".new").replace(path)
        return {key: settings.get(key) for key in changes}

    def audit(self, site):
        path = self.site(site) / "state" / "audit.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]
