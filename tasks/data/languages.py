"""Language tags."""

from functools import lru_cache

from babel import Locale

from tasks.data.labels import name_key

_ENGLISH = Locale("en")


@lru_cache(maxsize=1024)
def normalise_language(tag: str) -> str:
    """One spelling per language, as BCP 47 writes it: EN is en, and sr_latn is sr-Latn."""
    language, *subtags = name_key(tag).replace("_", "-").split("-")
    cased = [{2: part.upper(), 4: part.title()}.get(len(part), part.lower()) for part in subtags]
    return "-".join([language.lower(), *cased])


def is_registered_language(tag: str) -> bool:
    """Whether Unicode CLDR knows the language, and its script and region if it has them."""
    language, *subtags = tag.split("-")
    known = (part in _ENGLISH.scripts or part in _ENGLISH.territories for part in subtags)
    return language in _ENGLISH.languages and len(subtags) <= 2 and all(known)
