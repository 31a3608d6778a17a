"""Four real sites on default terms, and a coordinator that shows them whatever it likes."""

from client_app.gate.gate import Gate
from client_app.gate.site_file import load_site_file
from fedloom.masking.cohort import Cohort
from fedloom.messages import Instructions, Request, wire
from fedloom.messages.masking import MASK, Masking
from tasks.models.hub import find_model
from tasks.registry import build_task
from tests.support.kits import Kits

SITES = {"east": "de", "north": "de", "south": "es", "west": "en"}


def masked_kits(folder, model):
    return Kits(folder / "federation", model, languages=SITES, masked=True)


def allow(kits, site, **changes):
    usual = load_site_file(kits.site(site)).allow.model_dump(exclude_unset=True)
    kits.edit(site, allow=usual | changes)


def set_terms(kits, site, **terms):
    kits.edit(site, data={"default": {"path": str(kits.data / f"{site}.jsonl"), "privacy": terms}})


class Round:
    def __init__(self, kits, recipe, sites=tuple(SITES), **fields):
        self.kits, self.start = kits, build_task(recipe).initial_weights(0)
        self.requests, self.statements = {}, {}
        usual = {"job": "job-1", "stage": "train", "round": 1, "action": "train"}
        usual |= {"options": {"check": True}, "model": find_model(str(kits.model)).digests()}
        told = {"recipe": recipe.as_told_to_real_sites(), "masking": Masking(sites=list(sites))}
        self._fields = usual | told | fields

    def send(self, request):
        """To a gate that has only what is on its disk."""
        site = load_site_file(self.kits.site(request.instructions.site))
        site.state.mkdir(exist_ok=True)
        return wire.unpack_reply(Gate.of_site(site).answer(wire.pack_request(request)))

    def prepare(self, site, tensors=None, **fields):
        asked = Instructions(site=site, **self._fields | fields)
        self.requests[site] = wire.unpack_request(
            wire.pack_request(Request(asked, tensors or self.start))
        )
        report = self.send(self.requests[site]).report
        self.statements[site] = report.statement
        return report

    def prepare_all(self):
        for site in self._fields["masking"].sites:
            assert self.prepare(site).failure is None
        return self

    def mask(self, site, cohort=None, **shown):
        first = self.requests[site]
        roster = (self.kits.coordinator / "roster.signed").read_text()
        usual = {"prepared": first.digest, "cohort": cohort or self.statements, "roster": roster}
        masking = first.instructions.masking.model_copy(update=usual | shown)
        asked = first.instructions.model_copy(update={"action": MASK, "masking": masking})
        return self.send(Request(asked))

    def refusal(self, site, cohort=None, **shown):
        reply = self.mask(site, cohort, **shown)
        assert bool(reply.tensors) == (reply.report.failure is None)
        return reply.report.failure

    def only(self, *sites):
        return {site: self.statements[site] for site in sites}

    @property
    def cohort(self):
        return Cohort(self.statements, "equal")
