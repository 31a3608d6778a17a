"""The `fedloom` command."""
