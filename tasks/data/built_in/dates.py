"""The demo's rows: a date as one of eight languages writes it, and the same date in ISO 8601.

The dates are spelt by Unicode CLDR, through Babel. The one instruction is model-written. No date
occurs twice, so a model cannot pass by remembering.
"""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import cycle

from babel.dates import format_date

_LOCALES = ("en", "es", "de", "ca", "da", "sr_Latn", "hr", "eu")
_FIRST, _DAYS, _ROWS = date(1930, 1, 1), 95 * 365, 8 * 64


def date_rows() -> Iterator[dict[str, str]]:
    days = random.Random(0).sample(range(_DAYS), _ROWS)
    for number, locale in zip(days, cycle(_LOCALES)):
        day = _FIRST + timedelta(days=number)
        yield {
            "instruction": "Write this date of birth as YYYY-MM-DD.",
            "input": format_date(day, "long", locale=locale),
            "output": day.isoformat(),
            "lang": locale.partition("_")[0],
        }


def date_pairs() -> Iterator[dict[str, str]]:
    """The rejected response has the day and the month swapped, or else a wrong day."""
    for row in date_rows():
        year, month, day = row["output"].split("-")
        wrong = f"{day}-{month}" if day != month else f"{month}-{int(day) + 10}"
        yield {
            "prompt": f"{row['instruction']}\n\n{row['input']}",
            "chosen": row["output"],
            "rejected": f"{year}-{wrong}",
            "lang": row["lang"],
        }
