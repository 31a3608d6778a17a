"""Talking to a coordinator, as an operator or as a site."""
