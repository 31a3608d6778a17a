from fedloom.recipe import TaskSettings
from tasks.labels import Labels


def test_a_sites_log_names_a_near_miss_and_no_other_unlisted_label(caplog):
    labels = Labels(TaskSettings(kind="text-classification", model="any", labels=["0", "1"]))
    rows = [{"label": label} for label in ("1", "1.0", "1.0", "a slipped record", "another", "0")]

    assert labels.known(rows) == [(rows[0], 1), (rows[-1], 0)]
    assert [message.split("left out. ")[1] for message in caplog.messages] == [
        "'1.0' and '1' count as different labels.",
        "fedloom check shows the file's labels.",
    ]
