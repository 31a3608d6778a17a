import json
import shutil
import subprocess

import pytest

from client_app.gate.site_file import load_site_file
from fedloom_api.provisioning import certificates
from fedloom_cli.main import main
from tests.support.kits import Kits
from tests.support.tools import require_tool


def contents(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def roster(kits):
    return json.loads((kits.coordinator / "roster.json").read_text())


def openssl_accepts(ca, certificate, *options):
    command = [require_tool("openssl"), "verify", "-x509_strict", "-CAfile", ca, *options]
    return subprocess.run([*command, certificate], capture_output=True).returncode == 0


def test_openssl_accepts_each_certificate_for_its_names_and_purpose_alone(tmp_path, model):
    kits = Kits(tmp_path, model, names=["Fed.Example.org", "192.0.2.7", "2001:db8::7"])
    ca, server = kits.site("north") / "ca.crt", kits.coordinator / "server.crt"
    operator = kits.operator / "operator.crt"
    assert openssl_accepts(
        ca, server, "-purpose", "sslserver", "-verify_hostname", "fed.example.org"
    )
    assert openssl_accepts(ca, server, "-verify_ip", "192.0.2.7")
    assert openssl_accepts(ca, server, "-verify_ip", "2001:db8::7")
    assert openssl_accepts(ca, operator, "-purpose", "sslclient")
    assert not openssl_accepts(ca, server, "-verify_hostname", "other.example.org")
    assert not openssl_accepts(ca, server, "-purpose", "sslclient")
    assert not openssl_accepts(ca, operator, "-purpose", "sslserver")
    assert load_site_file(kits.site("north")).coordinator == "fed.example.org:8443"


def test_each_private_key_is_in_one_place_and_for_its_owner_alone(kits):
    secret = {path: text for path, text in contents(kits.out).items() if b"PRIVATE KEY" in text}
    assert sorted(path.parent.name for path in secret) == [
        *("ca", "coordinator", "north", "operator", "south", "west")
    ]
    assert len(set(secret.values())) == 6
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}


def test_running_again_changes_nothing_and_adding_a_site_little(kits):
    before = contents(kits.out)
    assert kits.provision() == 0
    assert contents(kits.out) == before
    kits.federation["sites"]["east"] = {}
    assert kits.provision() == 0
    after = contents(kits.out)
    assert {path.name for path in before if before[path] != after[path]} == {
        "roster.json",
        "roster.signed",
    }
    assert set(roster(kits)["sites"]) == {"north", "south", "west", "east"}


def test_renewal_keeps_every_key_even_if_the_kits_were_moved_away(kits, tmp_path):
    members, old_ca = roster(kits), shutil.copy(kits.out / "ca" / "ca.crt", tmp_path)
    shutil.move(kits.site("north"), tmp_path)
    shutil.move(kits.operator, tmp_path)
    keys = contents(kits.out, "*.key")
    kits.federation["certificate_days"] = 900
    assert kits.provision("--renew") == 0
    assert (contents(kits.out, "*.key"), roster(kits)) == (keys, members)
    for path in (kits.coordinator / "server.crt", kits.operator / "operator.crt"):
        assert certificates.days_left(certificates.read_certificate(path)) > 899
        assert openssl_accepts(old_ca, path)


def test_a_ca_near_its_end_is_renewed_so_that_old_kits_still_work(tmp_path, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_CA_DAYS", 20)
        kits = Kits(tmp_path, model)
    ca = kits.site("north") / "ca.crt"
    old_ca = shutil.copy(ca, tmp_path)
    assert kits.provision("--renew") == 0
    assert certificates.days_left(certificates.read_certificate(ca)) > 3000
    assert openssl_accepts(old_ca, kits.coordinator / "server.crt")


def test_a_new_name_gets_a_new_certificate(kits):
    kits.federation["coordinator"]["names"].append("new.example.org")
    assert kits.provision() == 0
    server = kits.coordinator / "server.crt"
    assert openssl_accepts(
        kits.coordinator / "ca.crt", server, "-verify_hostname", "new.example.org"
    )


def test_a_site_hands_over_only_its_public_key(kits, tmp_path):
    own = tmp_path / "own"
    assert main(["keygen", str(own)]) == 0
    made = contents(own)
    assert main(["keygen", str(own)]) == 2
    assert contents(own) == made
    kits.federation["sites"]["east"] = {"public_key": str(own / "site.pub")}
    assert kits.provision() == 0
    assert not (kits.site("east") / "site.key").exists()
    derived = subprocess.check_output(
        [require_tool("ssh-keygen"), "-yf", own / "site.key"], text=True
    )
    assert roster(kits)["sites"]["east"] == derived.strip()


def test_revocation_is_final_for_a_key_but_not_for_a_name(kits, tmp_path, capsys):
    old = roster(kits)
    kits.federation["sites"]["south"] = {"revoked": True}
    kits.federation["operators"] = ["night-shift"]
    assert kits.provision() == 0
    assert roster(kits)["revoked_keys"] == [old["sites"]["south"], old["operators"]["operator"]]
    assert (list(roster(kits)["sites"]), list(roster(kits)["operators"])) == (
        ["north", "west"],
        ["night-shift"],
    )
    kits.federation["sites"]["south"] = {}
    assert kits.provision() == 2
    main(["keygen", str(tmp_path / "new")])
    kits.federation["sites"]["south"] = {"public_key": str(tmp_path / "new" / "site.pub")}
    assert kits.provision() == 2  # the kit still holds the old private key
    (kits.site("south") / "site.key").unlink()
    assert kits.provision() == 0
    kits.federation["operators"] = ["operator"]
    assert kits.provision() == 2
    assert capsys.readouterr().err.count("was revoked") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f["sites"].pop("west"), "[sites.west] with revoked = true"),
        (lambda f: f["sites"].update({"../up": {}}), "cannot be a name"),
        (lambda f: f["sites"].update(North={}), "differ only in case"),
        (lambda f: f["sites"].update(x={"public_key": "kits/sites/west/site.pub"}), "that of west"),
        (lambda f: f["sites"].update(x={"public_key": "kits/sites/west/site.key"}), "private key"),
        (lambda f: f["sites"].update(x={"public_key": "kits/ca/ca.crt"}), "not an ECDSA public"),
        (lambda f: f["sites"].update(x={"public_key": "absent.pub"}), "Cannot read the public"),
        (lambda f: f["sites"].update(x={"revoke": True}), "Did you mean sites.x.revoked?"),
        (lambda f: f["coordinator"].update(names=["a.example:8443"]), "Leave out any port"),
        (lambda f: f["coordinator"].update(names=["10.0.0.256"]), "not a host name"),
        (lambda f: f["coordinator"].update(port=8444), "must differ"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(kits, capsys, change, message):
    before = contents(kits.out)
    change(kits.federation)
    assert kits.provision() == 2
    assert message in capsys.readouterr().err
    assert contents(kits.out) == before


@pytest.mark.parametrize(
    ("lost", "message"),
    [("ca", "has no ca folder"), ("ca/ca.key", "is missing"), ("ca/roster.json", "is missing")],
)
def test_a_federation_that_lost_its_record_does_not_start_over(kits, capsys, lost, message):
    shutil.move(kits.out / lost, kits.folder)
    before = contents(kits.out)
    assert kits.provision() == 2
    assert message in capsys.readouterr().err
    assert contents(kits.out) == before
