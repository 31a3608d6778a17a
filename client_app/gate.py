"""The site's single exit: every reply is built here, errors and metrics included."""

import traceback
from contextlib import closing, suppress
from datetime import UTC, datetime

from flwr.app import RecordDict

from client_app.errors import SiteError, classify
from client_app.methods import find_action
from client_app.policy import Policy
from client_app.site import Site
from client_app.store import SiteStore
from fedloom.errors import first_line
from fedloom.messages import Failure, Reply, Report, Request
from fedloom.site_folder import SiteFolder
from fedloom.wire import pack_reply, unpack_request


class Gate:
    def __init__(self, folder: SiteFolder, policy: Policy) -> None:
        self._folder = folder
        self._policy = policy

    def answer(self, content: RecordDict) -> RecordDict:
        """Never raises, because Flower would send the exception's text to the coordinator."""
        try:
            return pack_reply(self._serve(_read(content)))
        except Exception as error:
            self._log(error)
            detail = _describe(error) if self._policy.simulated else None
            return refusal(classify(error), detail)

    def _serve(self, request: Request) -> Reply:
        asked = request.instructions
        self._policy.admit(asked)
        action = find_action(asked.recipe.method, asked.action)
        with closing(SiteStore(self._folder.store)) as store:
            if reply := store.stored_reply(request):
                self._policy.release(reply)
                return reply
            site = Site(self._folder, asked, store.state_before(request))
            answer = action(site, request)
            report = Report(state=answer.state, best_round=answer.best_round, **site.measured)
            reply = Reply(report, answer.upload)
            self._policy.release(reply)
            return store.commit(request, site.state, reply)

    def _log(self, error: Exception) -> None:
        entry = f"{datetime.now(UTC).isoformat()}\n{''.join(traceback.format_exception(error))}\n"
        # The error may well be a full disk.
        with suppress(OSError), self._folder.log.open("ab") as log:
            log.write(entry.encode(errors="replace"))


def refusal(failure: Failure, detail: str | None = None) -> RecordDict:
    return pack_reply(Reply(Report(state="failed", failure=failure.name, detail=detail or None)))


def _read(content: RecordDict) -> Request:
    try:
        return unpack_request(content)
    except (KeyError, TypeError, ValueError) as error:
        raise SiteError(Failure.BAD_REQUEST, first_line(error)) from error


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, SiteError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="replace").decode()[:1000]
