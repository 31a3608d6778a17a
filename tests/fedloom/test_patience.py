import pytest

from fedloom.methods.patience import Patience


def pauses(losses, **settings):
    patience, states = Patience(**settings), []
    for checked_round, loss in enumerate(losses, start=1):
        patience = patience.after(loss, checked_round)
        states.append(patience.exhausted)
    return states


@pytest.mark.parametrize(
    ("losses", "settings", "expected"),
    [
        ([2.0, 1.8, 1.9, 1.85, 1.7], {}, [False, False, True, True, False]),
        ([2.0, 1.8, 1.9, 1.85, 1.7], {"limit": 2}, [False, False, False, True, False]),
        ([1.0, 1.0], {}, [False, True]),
        ([1.0, 0.95, 0.85], {"min_delta": 0.1}, [False, True, False]),
    ],
)
def test_a_site_pauses_without_a_new_best_and_resumes_with_one(losses, settings, expected):
    assert pauses(losses, **settings) == expected
