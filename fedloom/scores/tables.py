"""The scores of a table's model whose outcome is a number, or a time to an event."""

from fedloom.scores import Mean, Ratio

UNEXPLAINED = Ratio(
    name="unexplained",
    better="lower",
    bound=4,
    title="Unexplained variance",
    meaning="The squared error, as a share of that of always giving the training mean.",
)
MAE = Mean(
    name="mae",
    better="lower",
    bound=1,
    title="Mean absolute error",
    meaning="How far a prediction is from the outcome, in the outcome's own unit.",
)
C_INDEX = Ratio(
    name="c_index",
    better="higher",
    bound=1,
    title="C-index",
    meaning="Of the pairs of a site's patients, the share in which the earlier event had the "
    "higher risk.",
)
# No bound holds one patient's part in these, so they are given only where a split is exact.
NEVER_NOISED = (MAE, C_INDEX)
