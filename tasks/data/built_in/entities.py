"""The built-in notes with entities: diseases of ICD-10-CM, and Unicode CLDR's places and dates.

The sentences round them are model-written. A disease is a group, so none is in two splits.
"""

import random
import string
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

from babel import Locale
from babel.dates import format_date

from tasks.data.built_in.icd10 import icd10_rows

_SENTENCES = (
    "Admitted on {Date} with {Disease}, two weeks after coming back from {Place}.",
    "Known {Disease}, first treated in {Place}. Review is due on {Date}.",
    "The scan of {Date} showed no sign of {Disease}.",
    "Born in {Place}, and has had {Disease} since childhood.",
    "Referred because of {Disease}. Sleeps badly, and eats well.",
    "Seen again on {Date}. The family has moved to {Place}, and all are well.",
    "We suspect {Disease} and have ordered blood tests for {Date}.",
)
_ROWS, _MOST_WORDS = 800, 4


def entity_rows() -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    names = {row["text"].lower(): row["group"] for row in icd10_rows()}
    plain = [n for n in names if len(n.split()) <= _MOST_WORDS and n.replace(" ", "").isalpha()]
    places = sorted(name for code, name in Locale("en").territories.items() if code.isalpha())
    for disease in chance.sample(plain, _ROWS):
        day = date(2000, 1, 1) + timedelta(days=chance.randrange(9000))
        when = format_date(day, chance.choice(["short", "medium", "long"]), locale="en_GB")
        values = {"Disease": disease, "Place": chance.choice(places), "Date": when}
        text, spans = "", []
        for words, label, *_ in string.Formatter().parse(chance.choice(_SENTENCES)):
            text += words
            if label:
                spans.append([len(text), len(text) + len(values[label]), label])
                text += values[label]
        yield {"text": text, "spans": spans, "group": names[disease]}
