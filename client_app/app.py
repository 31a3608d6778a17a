"""The Flower ClientApp.

In simulation a Flower node is only a worker, and each message says which site's folder to serve.
"""

from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.gate import Gate, refusal
from client_app.policy import Policy
from fedloom.code_identity import SOURCE_ROOT, code_digest
from fedloom.messages import Failure
from fedloom.site_folder import SiteFolder

app = ClientApp()


@app.query("fedloom")
def answer(message: Message, context: Context) -> Message:
    return Message(_answer_as_simulated_site(message.content, context), reply_to=message)


def _answer_as_simulated_site(content: RecordDict, context: Context) -> RecordDict:
    route = content.config_records.get("simulation")
    # Only a node of the simulation engine may let the coordinator name a folder.
    if route is None or set(context.node_config) != {"partition-id", "num-partitions"}:
        return refusal(Failure.POLICY)
    if route["code"] != code_digest():
        return refusal(
            Failure.VERSION,
            f"the worker imported other code, from {SOURCE_ROOT}. Under `flwr run`, stop the "
            "local SuperLink that an earlier run left, and run again.",
        )
    return Gate(SiteFolder(Path(str(route["folder"]))), Policy(simulated=True)).answer(content)
