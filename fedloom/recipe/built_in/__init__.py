"""The built-in recipes: one commented TOML file each, beside this module."""

from pathlib import Path


def built_in_recipes() -> dict[str, Path]:
    """Recipe files by name; a paper's full-scale setting is `paper/NAME`."""
    root = Path(__file__).parent
    files = [*sorted(root.glob("*.toml")), *sorted(root.glob("paper/*.toml"))]
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in files}
