import pytest

from fedloom.errors import InputError
from fedloom.recipe import TaskSettings
from tasks.data.labels import Labels, name_key


def listing(*labels):
    return Labels(TaskSettings(kind="text-classification", model="any", labels=list(labels)))


@pytest.mark.parametrize(
    "spellings",
    [("1", "1.0", "1.00", "1."), ("Yes", "yes", "YES."), ("a b", "A \xa0B"), ("-1", "-1.0")],
)
def test_spellings_of_one_name(spellings):
    assert len(set(map(name_key, spellings))) == 1


def test_names_that_only_look_alike():
    names = ["1", "01", "10", "1.1", "1.10", "1.01", "-1", "E11", "E11.0", "HIV+", "HIV-", ".", ""]
    assert len(set(map(name_key, names))) == len(names)


def test_any_spelling_of_a_listed_label_is_known_and_the_log_names_no_other(caplog):
    rows = [{"label": label} for label in ("1", "1.0", "a slipped record", "another", "NO")]
    assert listing("no", "1").known(rows) == [(rows[0], 1), (rows[1], 1), (rows[-1], 0)]
    (message,) = caplog.messages
    assert "left out" in message
    assert "slipped" not in message


def test_two_outputs_for_one_label_are_one_class():
    """Else a coordinator that lists both could let one row's spelling move all the others."""
    labels = listing("Yes", "no", "yes")
    assert (len(labels), labels.find(["yes"]), labels.find(["Yes"])) == (3, 0, 0)
    assert labels.merged([0.25, 0.375, 0.375]) == {"Yes": 0.625, "no": 0.375}
    with pytest.raises(InputError, match="two or more, not 1"):
        listing("1", "1.0").require_choice()
