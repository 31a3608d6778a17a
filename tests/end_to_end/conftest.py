import pytest

from tests.support.processes import Command


@pytest.fixture
def start(tmp_path):
    """Starts commands. None may try to reach beyond this machine, and all are ended afterwards."""
    commands = []

    def start_command(*arguments, **options):
        commands.append(Command(arguments, tmp_path / f"command-{len(commands)}", **options))
        return commands[-1]

    yield start_command
    for command in commands:
        command.end()
    assert [line for command in commands for line in command.outside_connections] == []
