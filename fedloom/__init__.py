"""What the coordinator and the sites share: recipes, messages, tensors and storage."""

__version__ = "0.1.0"


def is_compatible(version: str) -> bool:
    """Releases that differ only in their last number speak the same protocol."""
    return version.split(".")[:2] == __version__.split(".")[:2]
