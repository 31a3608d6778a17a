"""Kits, audit logs, and what a released site or coordinator sends and expects."""

import json
import tomllib
from pathlib import Path

import pytest
from cryptography import x509

from tests.released.support import fedloom, read_exchange, read_json, submit

FEDERATIONS = ["private_federation", "plain_federation"]


def contents(*patterns):
    return {path: path.read_bytes() for one in patterns for path in Path("kits").rglob(one)}


def keys_in(table, prefix=""):
    found = {prefix + key for key in table}
    for key, value in table.items():
        if isinstance(value, dict) and key != "options":
            found |= keys_in(value, f"{prefix}{key}.")
    return found


def test_provisioning_again_keeps_every_key_certificate_and_site_file(released):
    released("private_federation")
    before, roster = (
        contents("*.key", "*.pub", "*.crt", "site.toml"),
        read_json("kits/ca/roster.json"),
    )
    assert (list(roster["sites"]), len(roster["revoked_keys"])) == (["north", "south", "west"], 2)

    fedloom("provision", "federation.toml", "--out", "kits")
    assert {path: path.read_bytes() for path in before} == before
    assert roster.items() <= read_json("kits/coordinator/roster.json").items()


def test_renewed_certificates_are_trusted_by_the_released_kits(released):
    released("private_federation")
    authority = x509.load_pem_x509_certificate(Path("kits/sites/north/ca.crt").read_bytes())
    before, keys = contents("server.crt", "operators/operator/operator.crt"), contents("*.key")
    assert len(before) == 2

    fedloom("provision", "federation.toml", "--out", "kits", "--renew")
    for path, old in before.items():
        assert path.read_bytes() != old
        x509.load_pem_x509_certificate(path.read_bytes()).verify_directly_issued_by(authority)
    assert {path: path.read_bytes() for path in keys} == keys


@pytest.mark.parametrize(
    ("revoked", "restored"),
    [("revoked = true", ""), ('"operator",', '"operator", "leaver",')],
    ids=["site", "operator"],
)
def test_a_revoked_key_stays_revoked(released, capsys, revoked, restored):
    released("private_federation")
    path = Path("federation.toml")
    path.write_text(path.read_text().replace(revoked, restored))
    fedloom("provision", path, "--out", "kits", status=2)
    assert "was revoked" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("name", FEDERATIONS)
def test_the_audit_logs_are_whole(released, name):
    expected = released(name)
    for site, state in expected["states"].items():
        then = expected["stopped"][site]["audit"]
        said = fedloom("audit", state, "--head", then["head"])
        assert then["head"] in said
        assert f" {then['entries']} entries" in said


@pytest.mark.parametrize("name", FEDERATIONS)
def test_released_messages_keep_their_text_identity_and_signature(released, name):
    exchanges = released(name)["exchanges"]
    assert len(exchanges) == 3
    for exchange in exchanges:
        assert read_exchange(exchange) == {
            "identity": exchange["identity"],
            "request": exchange["request"]["digest"],
            "reply": exchange["reply"]["digest"],
            "signed": True,
        }


def test_a_new_job_sends_no_key_that_a_released_site_would_reject(released):
    exchanges = released("plain_federation")["exchanges"]
    known = {key for one in exchanges for key in keys_in(json.loads(one["request"]["header"]))}

    headers = submit("next", "method={rounds=1, best='global'}", "federation.sites=north")
    assert {key for header in headers for key in keys_in(header)} == known
    # Sites and operators open the output folder too, before they have upgraded.
    old, new = (tomllib.loads(Path(job, "recipe.toml").read_text()) for job in ("job", "next"))
    del new["versions"], new["federation"]["sites"]
    assert keys_in(new) <= keys_in(old)
