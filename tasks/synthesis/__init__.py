"""Synthetic text: generating it for a control code, and judging it against real rows."""
