import pytest

from fedloom.errors import JobError
from server_app.outputs.folder import OutputFolder
from server_app.report.page import write_report
from server_app.rounds.progress import Event, Progress, plain_line
from tests.support import tiny
from tests.support.in_process import run_job
from tests.support.pages import Page


def test_the_page_is_self_contained_and_shows_each_languages_gain(recipe, tmp_path):
    summary = run_job(recipe(), tmp_path, report=True).summary
    page = Page(tmp_path)
    assert len(page.links) == 4
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    for language, scores in summary["languages"].items():
        before, after = scores["before"]["loss"], scores["after"]["loss"]
        row = page.texts[page.texts.index(language) :][:5]
        assert row[2:] == [f"{before:.3f}", f"{after:.3f}", f"{(after - before) / before:+.1%}"]

    written = (tmp_path / "report.html").read_bytes()
    write_report(OutputFolder(tmp_path))
    assert (tmp_path / "report.html").read_bytes() == written


def test_pauses_and_saved_steps_are_shown(recipe, tmp_path):
    settings = recipe("data.max_train_rows=6", "train.learning_rate=0.1", "method.rounds=40")
    saved = run_job(settings, tmp_path, report=True).summary["cost"]["steps_saved"]
    page = Page(tmp_path)
    assert any(f"Pausing saved {saved} of" in text for text in page.texts)
    assert "paused" in page.plot_texts()


def test_site_names_from_the_data_stay_text_and_stay_in_the_folder(recipe, tmp_path):
    names = {"de": "<script>alert(1)</script>", "en": "../../$x^$", "es": "_東京"}
    path = tiny.save_rows(
        tmp_path / "r.jsonl", [r | {"ward": names[r["lang"]]} for r in tiny.rows()]
    )
    by_ward = ("partition.kind=column", "partition.column=ward", "method.name=local")
    run_job(recipe(f"data.path={path}", *by_ward), tmp_path / "out", report=True)
    page = Page(tmp_path / "out")
    assert "script" not in page.tags
    assert set(names.values()) <= set(page.texts) & page.plot_texts()
    assert {entry.name for entry in tmp_path.iterdir()} == {"r.jsonl", "out"}
    assert len(list((tmp_path / "out" / "adapter").iterdir())) == 3


def test_a_failed_job_can_be_reported_with_its_error(recipe, tmp_path):
    with pytest.raises(JobError):
        run_job(recipe("train.learning_rate=1e30"), tmp_path)
    write_report(OutputFolder(tmp_path))
    text = " ".join(Page(tmp_path).texts)
    assert "Its status is: failed" in text
    assert "no longer finite" in text


def test_time_left_goes_by_requests_left_and_workers():
    events = []
    progress = Progress(events.append)
    progress.requests_left, progress.at_once = 21, 2
    progress.stage("First")
    progress.request_took(30)
    progress.stage("Second")
    assert [plain_line(event) for event in events] == ["First", "Second (about 5 min left)"]


@pytest.mark.parametrize("method", ["fedavg", "ldes", "local", "central"])
def test_time_left_runs_down_to_zero(recipe, tmp_path, method):
    overfitting = ("data.max_train_rows=6", "train.learning_rate=0.1", "method.rounds=12")
    events = run_job(recipe(*overfitting, f"method.name={method}"), tmp_path).events
    *_, second_last, last = [event for event in events if event.text == "done"]
    assert second_last.seconds_left > last.seconds_left == 0


def test_control_characters_do_not_reach_the_terminal():
    assert plain_line(Event("warning", "a\x1b[2Jb")) == "Warning: a\\x1b[2Jb"
