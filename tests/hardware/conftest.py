import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """The run on the CPU shows that the test itself is sound."""
    return request.param
