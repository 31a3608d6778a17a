"""The built-in multilingual rows: names, dates and units from Unicode CLDR, through Babel.

The responses are CLDR's own translations. The instructions are model-written. All eight
versions of an item share a group, so no translation of a test row is trained on.
"""

from collections.abc import Callable, Iterator
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple

from babel import Locale
from babel.dates import format_date
from babel.units import format_unit


class _Asks(NamedTuple):
    country: str
    language: str
    date: str
    unit: str


_ASKS = {
    "en": _Asks(
        "What is this country called in English?",
        "What is this language called in English?",
        "Write this date in English.",
        "Write this quantity in English.",
    ),
    "es": _Asks(
        "¿Cómo se llama este país en español?",
        "¿Cómo se llama este idioma en español?",
        "Escribe esta fecha en español.",
        "Escribe esta cantidad en español.",
    ),
    "de": _Asks(
        "Wie heißt dieses Land auf Deutsch?",
        "Wie heißt diese Sprache auf Deutsch?",
        "Schreibe dieses Datum auf Deutsch.",
        "Schreibe diese Menge auf Deutsch.",
    ),
    "ca": _Asks(
        "Com es diu aquest país en català?",
        "Com es diu aquesta llengua en català?",
        "Escriu aquesta data en català.",
        "Escriu aquesta quantitat en català.",
    ),
    "da": _Asks(
        "Hvad hedder dette land på dansk?",
        "Hvad hedder dette sprog på dansk?",
        "Skriv denne dato på dansk.",
        "Skriv denne mængde på dansk.",
    ),
    "sr": _Asks(
        "Kako se ova zemlja zove na srpskom?",
        "Kako se ovaj jezik zove na srpskom?",
        "Napiši ovaj datum na srpskom.",
        "Napiši ovu količinu na srpskom.",
    ),
    "hr": _Asks(
        "Kako se ova zemlja zove na hrvatskom?",
        "Kako se ovaj jezik zove na hrvatskom?",
        "Napiši ovaj datum na hrvatskom.",
        "Napiši ovu količinu na hrvatskom.",
    ),
    "eu": _Asks(
        "Nola esaten da herrialde hau euskaraz?",
        "Nola esaten da hizkuntza hau euskaraz?",
        "Idatzi data hau euskaraz.",
        "Idatzi kantitate hau euskaraz.",
    ),
}

_UNITS = [
    *(f"duration-{unit}" for unit in ("second", "minute", "hour", "day", "week", "month", "year")),
    *(f"length-{unit}" for unit in ("millimeter", "centimeter", "meter", "kilometer")),
    *(f"mass-{unit}" for unit in ("milligram", "gram", "kilogram")),
    *(f"volume-{unit}" for unit in ("milliliter", "liter")),
]
_AMOUNTS = (1, 2, 5, 12, 21, 30, 48, 100, 250)
_DATES = [date(2020, 1, 1) + timedelta(days=11 * step) for step in range(200)]

_Item = tuple[str, str, Callable[..., str | None]]  # kind, key, its text in a locale


def cldr_rows() -> Iterator[dict[str, str]]:
    locales = {lang: Locale.parse("sr_Latn" if lang == "sr" else lang) for lang in _ASKS}
    others = [lang for lang in _ASKS if lang != "en"]
    for number, (kind, key, text_in) in enumerate(_items(locales["en"])):
        texts = {lang: text_in(locale=locale) or "" for lang, locale in locales.items()}
        if not all(texts.values()):
            continue
        for lang, text in texts.items():
            source = others[number % len(others)] if lang == "en" else "en"
            yield {
                "instruction": getattr(_ASKS[lang], kind),
                "input": texts[source],
                "output": text,
                "lang": lang,
                "group": f"{kind}-{key}",
            }


def _items(english: Locale) -> Iterator[_Item]:
    not_countries = {"EU", "EZ", "QO", "UN", "XA", "XB", "ZZ"}
    for code in sorted(english.territories.keys() - not_countries):
        if code.isalpha():
            yield "country", code, lambda locale, code=code: locale.territories.get(code)
    for code in sorted(english.languages):
        if len(code) == 2:
            yield "language", code, lambda locale, code=code: locale.languages.get(code)
    for day in _DATES:
        yield "date", day.isoformat(), partial(format_date, day, "full")
    for unit in _UNITS:
        for amount in _AMOUNTS:
            yield "unit", f"{amount}-{unit}", partial(format_unit, amount, unit, "long")
