"""Reads a table of patients column by column, which a million rows need."""
