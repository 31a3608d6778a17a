"""Language tags."""


def normalise_language(tag: str) -> str:
    """One spelling per language, as BCP 47 writes it: EN is en, and sr_latn is sr-Latn."""
    language, *subtags = tag.strip().replace("_", "-").split("-")
    cased = [{2: part.upper(), 4: part.title()}.get(len(part), part.lower()) for part in subtags]
    return "-".join([language.lower(), *cased])
