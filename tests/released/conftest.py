import pytest
from huggingface_hub import constants

from tests.released.support import unpack


@pytest.fixture
def released(tmp_path, monkeypatch):
    """`released(name)` unpacks an archive into the current folder, and returns what to expect."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    return lambda name: unpack(name, tmp_path)
