"""Each method's declaration."""
