"""The hub's own client against a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from fedloom.errors import InputError
from fedloom.kits import hub_token
from tasks.models.hub import ModelFiles, find_model, find_own_model

NAME, TOKEN = "clinic/gated", "hf_letMeIn"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_down, self.refusal, self.requests = False, None, 0
        self.publish(b"first weights")

    def publish(self, weights, readme=b""):
        self.files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": weights}
        self.commit = hashlib.sha1(weights + readme).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        hub.requests += 1
        if hub.is_down:
            self.answer(500)
        elif NAME not in self.path:
            self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path, "size": len(body), "oid": etag(body)}
                for path, body in hub.files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif self.path.startswith("/api/"):
            self.answer(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        elif hub.refusal and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(hub.refusal[0], **hub.refusal[1])
        else:
            body = hub.files[name]
            self.answer(200, body, ETag=etag(body), **{"X-Repo-Commit": hub.commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def etag(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": str(tmp_path / "no login"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for variable in ("HF_TOKEN", hub_token._FILE_VARIABLE):
            monkeypatch.setenv(variable, "")  # so that it is put back
            monkeypatch.delenv(variable)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


GATED = {"X-Error-Code": "GatedRepo"}


@pytest.mark.parametrize("status", [401, 403])  # without a token, and before the terms are accepted
def test_a_gated_model_asks_for_its_terms_and_a_token(hub, monkeypatch, status):
    hub.refusal = (status, GATED)
    with pytest.raises(InputError, match=f"huggingface.co/{NAME}, accept its terms.* HF_TOKEN"):
        find_model(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert find_model(NAME).revision == hub.commit


def test_a_token_that_may_not_read_gated_models_is_no_connection_fault(hub):
    hub.refusal = (403, {})
    with pytest.raises(InputError, match=r"HTTP 403.*read token"):
        find_model(NAME)


def test_a_wrong_name_is_not_called_gated(hub):
    with pytest.raises(InputError, match="Check the name") as error:
        find_model("clinic/mistyped")
    assert "is a gated model" not in str(error.value)


def test_a_kits_token_counts_from_the_moment_it_is_there(hub, tmp_path):
    hub.refusal, file = (401, GATED), hub_token.offer_kit_token(tmp_path)
    with pytest.raises(InputError, match=f"accept its terms.* in {tmp_path}/hub.token"):
        find_model(NAME)
    file.write_text(f"HF_TOKEN={TOKEN}\nsecond line")
    with pytest.raises(InputError, match="the hub's token and nothing else") as error:
        find_model(NAME)
    assert TOKEN not in str(error.value)
    file.write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    assert find_model(NAME).revision == hub.commit


def coordinators_digests(hub, folder):
    for name, body in hub.files.items():
        (folder / name).write_bytes(body)
    return ModelFiles(folder, None).digests()


def test_an_older_copy_is_refreshed_as_soon_as_the_hub_is_back(hub, tmp_path):
    older = find_model(NAME).revision
    hub.publish(b"second weights")
    wanted = coordinators_digests(hub, tmp_path)
    hub.is_down = True
    assert find_own_model(NAME, hub.commit, {}, wanted).revision == older
    hub.is_down = False
    assert find_own_model(NAME, hub.commit, {}, wanted).digests() == wanted


def test_a_copy_with_the_right_files_needs_no_hub(hub, tmp_path):
    older = find_model(NAME).revision
    hub.publish(b"first weights", readme=b"a new model card")
    hub.requests = 0
    assert (
        find_own_model(NAME, hub.commit, {}, coordinators_digests(hub, tmp_path)).revision == older
    )
    assert hub.requests == 0
