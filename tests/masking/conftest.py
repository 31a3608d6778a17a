import pytest

from tests.support.masked import masked_kits


@pytest.fixture
def kits(tmp_path, model):
    return masked_kits(tmp_path, model)
