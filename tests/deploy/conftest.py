from tests.end_to_end.conftest import start  # noqa: F401
