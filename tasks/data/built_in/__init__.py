"""The data sets that `builtin:` names."""
