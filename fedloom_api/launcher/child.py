"""What every engine does for its supervisor.

It reads its order from standard input and writes events to the descriptor in its argument. It
never shuts Ray down politely, which would wait for ever on a stuck worker: the supervisor ends
the whole session as soon as it has the verdict.
"""

import json
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, storable, unexpected
from fedloom_api.launcher.processes import end_session
from server_app.outputs.run_log import Line, end_line

Send = Callable[[Line], None]


def obey(run: Callable[[dict[str, Any], Send], None]) -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    events = os.fdopen(descriptor, "w", encoding="utf-8", buffering=1)
    order = json.loads(sys.stdin.readline())
    watchdog = threading.Thread(target=_end_with_supervisor, args=[Path.cwd()])
    watchdog.start()

    def send(line: Line) -> None:
        events.write(json.dumps(line) + "\n")

    with reporting_errors(send):
        run(order, send)


@contextmanager
def reporting_errors(send: Send) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        traceback.print_exc()
        advice = {} if isinstance(error, FedloomError) else {"error": unexpected(error)}
        send(end_line(error) | advice | {"storable": storable(error)})


def _end_with_supervisor(scratch: Path) -> None:
    """Standard input closes when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getsid(0))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
