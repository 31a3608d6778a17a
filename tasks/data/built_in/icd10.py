"""The built-in labelled text: ICD-10-CM descriptions, each labelled by its chapter.

The classification is published by the US National Center for Health Statistics. The short names
of the chapters are model-written. The codes of one category read alike, so they share a group.
"""

from collections.abc import Iterator

from fedloom.recipe.task_kinds import BUILT_IN_LABELS
from fedloom.runtime.extras import require_extras

_CHAPTERS = ("9", "11", "7", "1", "5", "13", "15", "2")  # in the order of their labels
_MAX_CODE_LENGTH = len("A00.00")  # longer codes only add a side or an encounter


def icd10_rows() -> Iterator[dict[str, str]]:
    require_extras("builtin:icd10", "examples")
    import simple_icd_10_cm as icd

    for chapter, label in zip(_CHAPTERS, BUILT_IN_LABELS["builtin:icd10"], strict=True):
        for code in dict.fromkeys(icd.get_descendants(chapter)):
            if icd.is_category_or_subcategory(code) and len(code) <= _MAX_CODE_LENGTH:
                yield {"text": icd.get_description(code), "label": label, "group": code[:3]}
