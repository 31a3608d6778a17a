"""Limits on what a data file may hold: far above real use, and quick to refuse."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 100
MAX_TURNS = 10_000
MAX_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 500_000_000
MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked

ROW_TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters."
