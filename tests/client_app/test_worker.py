"""The resident worker's failure paths, against Flower's own SuperNode code in this process."""

import hashlib
import re
import threading
import time

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.main import create_app
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.start_client_internal import _pull_and_store_message

from fedloom.flower.daemons import server
from fedloom.flower.internals import NodeTasks
from fedloom_api.remote.bundle import bundle_files
from tests.support.processes import ROOT


class Node:
    def __init__(self, socket):
        self._factory = NodeStateFactory(ObjectStoreFactory())
        self.state = self._factory.state()
        self.state.set_node_id(7)
        self.socket, self._server = socket, server(create_app(self._factory), socket)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()
        while self._thread.is_alive() and not self._server.started:
            time.sleep(0.01)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def receive(self, text, run=1, ttl=60, download=None):
        TaskIdentity.run_id = run
        message = Message(RecordDict({"text": ConfigRecord({"text": text})}), 7, "query", ttl=ttl)
        message.metadata.__dict__["_message_id"] = message.object_id
        objects = get_all_nested_objects(message)
        bundle, record = build_fab_from_files(bundle_files({"job": ""}))[0], Run.create_empty(run)
        record.fab_hash = hashlib.sha256(bundle).hexdigest()
        _pull_and_store_message(
            *(self.state, self._factory.objectstore_factory.store(), {}),
            receive=lambda: (message, get_object_tree(message)),
            get_run=lambda number: record,
            get_fab=lambda digest, number: Fab(digest, bundle, {}),
            pull_object=download or (lambda number, name: objects[name].deflate()),
            confirm_message_received=lambda number, name: None,
            trusted_entities=None,
        )
        return message.metadata.message_id

    def answered(self):
        replies = self.state.get_messages_legacy(is_reply=True)
        return [reply.metadata.reply_to_message_id for reply in replies]


@pytest.fixture
def node(tmp_path):
    (folder := tmp_path / ("longer than an address " * 6)).mkdir()
    node = Node(folder / "node.sock")
    yield node
    node.stop()
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def echo(content):
    return content


def test_a_task_whose_run_ended_during_its_download_does_not_block_the_next(node):
    def run_ended(number, name):
        raise RunNotRunningException

    tasks, later = NodeTasks(node.socket), []
    node.receive("orphan", download=run_ended)
    threading.Timer(1.5, lambda: later.append(node.receive("next", run=2))).start()
    assert tasks.serve_one(echo)
    assert node.answered() == later != []
    assert not tasks.serve_one(echo)


def test_a_message_that_expires_during_the_work_is_still_answered(node):
    asked = node.receive("slow", ttl=0.1)
    time.sleep(0.2)
    assert NodeTasks(node.socket).serve_one(echo)
    [reply] = node.state.get_messages_legacy(is_reply=True)
    assert reply.metadata.reply_to_message_id == asked
    assert reply.metadata.ttl > 0


def test_long_work_keeps_its_task_alive_though_a_heartbeat_fails(node, monkeypatch):
    monkeypatch.setattr("fedloom.flower.internals._HEARTBEAT_SECONDS", 0.05)
    real, beats = node.state.acknowledge_task_heartbeat, threading.Semaphore(0)
    failures = [OSError("the node answers 500")]

    def acknowledge(task):
        if failures:
            raise failures.pop()
        beats.release()
        return real(task)

    monkeypatch.setattr(node.state, "acknowledge_task_heartbeat", acknowledge)

    def long_work(content):
        assert all(beats.acquire(timeout=30) for _ in range(3))
        return content

    asked = node.receive("long")
    assert NodeTasks(node.socket).serve_one(long_work)
    assert node.answered() == [asked]


def test_a_node_that_goes_away_is_an_error_and_no_hang(node):
    node.receive("doomed")
    with pytest.raises(httpx.TransportError):
        NodeTasks(node.socket).serve_one(lambda content: node.stop() or content)


def test_flowers_internals_are_used_in_two_modules():
    private = re.compile(r"flwr\.(cli|proto|supercore|superlink|supernode|common\.serde)\b")
    packages = ("*_app", "fedloom*", "strategies", "tasks")
    sources = [path for package in packages for path in ROOT.glob(f"{package}/**/*.py")]
    users = [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))]
    assert sorted(users) == ["daemons.py", "internals.py"]
