from fedloom_cli.display import open_display
from server_app.rounds.progress import Event


def test_a_terminal_shows_each_sites_state_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with open_display() as show:
        show(Event("stage", "Round 2 of 9"))
        for site, state in (("[bold]north", "training"), ("south", "paused"), ("west", "late")):
            show(Event("site", state, site, loss=1.25, seconds_left=4000))
    lines = capsys.readouterr().out.splitlines()
    for site, state in (("[bold]north", "training"), ("south", "paused"), ("west", "late")):
        assert any(site in line and state in line and "1.250" in line for line in lines)
    assert any("about 1 h 7 min left" in line for line in lines)
    assert any("Round 2 of 9: 1 training, 1 paused, 1 late" in line for line in lines)
