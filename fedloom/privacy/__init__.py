"""The privacy arithmetic that both sides share. None of it needs torch or sees a row."""
