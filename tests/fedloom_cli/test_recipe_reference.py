import re

from fedloom.recipe import Section
from fedloom.recipe.loading import load_recipe
from fedloom_cli.recipe_reference import MARKER, with_reference
from tests.support.processes import ROOT


def test_the_manual_is_up_to_date():
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert page == with_reference(page), "docs/recipes.md is stale. Run: make docs"


def test_the_reference_lists_exactly_the_keys_that_a_recipe_has():
    keys = set()
    for name, value in load_recipe("private-lora"):
        keys |= {f"{name}.{key}" for key, _ in value} if isinstance(value, Section) else {name}
    assert set(re.findall(r"^\| `([\w.]+)`", with_reference(MARKER), re.MULTILINE)) == keys


def test_values_and_defaults_come_from_the_schema():
    reference = with_reference(MARKER)
    assert "| `method.trim` | number ≥ 0, < 0.5 | 0.2 |" in reference
    assert "| `synthesis.selection` | `sample`, `top` | `top` |" in reference
    assert "| `task.model` | text | required |" in reference
    assert (
        "| `data.shots` | integer > 0 | all | Training rows kept per site and label |" in reference
    )
