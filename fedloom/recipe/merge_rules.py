"""The LoRA merging rules that a recipe can name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MergeRule:
    """What a rule asks of a site. Its arithmetic is in `strategies.merging`."""

    trains_a: bool = True
    private_b: bool = False
    fixed_basis: bool = False  # the merged adapter is the plain mean of the uploads


MERGE_RULES = {
    "average": MergeRule(fixed_basis=True),
    "frozen-a": MergeRule(trains_a=False, fixed_basis=True),
    "svd": MergeRule(),
    "fedsvd": MergeRule(trains_a=False),
    "shared-a": MergeRule(private_b=True),
}
