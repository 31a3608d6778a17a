"""What the coordinator and the sites share: recipes, messages, tensors and storage."""

__version__ = "0.1.0"
