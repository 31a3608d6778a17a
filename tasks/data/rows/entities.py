"""Reads a row's entities, from tokens and tags or from text and spans. It holds text and spans."""

import json
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tasks.data.labels import name_key
from tasks.data.rows.cells import as_list, as_name, as_text, is_filled, is_list

WORDS = "word_ends"  # where each of the given tokens ends in the text; only their rows have it

_OPENING, _CLOSING = "BSU", "ESLU"  # the prefixes of IOB2, IOBES and BILOU
_PREFIXES = frozenset("BIESLU")
_UNTYPED = "entity"  # of the tags B and I by themselves
_KEYS = (
    ("start", "begin", "start_offset"),
    ("end", "end_offset"),
    ("label", "type", "entity", "entity_group", "tag", "labels"),
)


class Span(NamedTuple):
    start: int
    end: int  # the first place past it
    label: str


def spans_in(cell: str) -> list[Span]:
    return [Span(*span) for span in json.loads(cell)]


def with_entities(cells: dict[str, Any], is_labelled: bool) -> dict[str, Any]:
    has_text = "text" in cells and ("spans" in cells or not is_labelled)
    if has_text and not (is_filled(cells.get("tags")) and not is_filled(cells.get("spans"))):
        text = as_text(cells["text"], "text")
        return cells | ({"spans": _packed(_given(cells["spans"], text))} if is_labelled else {})
    if "tokens" not in cells or (is_labelled and "tags" not in cells):
        return cells
    tokens = [as_text(token, "tokens").strip() for token in _items(cells["tokens"], "tokens")]
    ends = [end - 1 for end in accumulate(len(token) + 1 for token in tokens)]
    found = cells | {"text": " ".join(tokens), WORDS: json.dumps(ends)}
    if not is_labelled:
        return found
    tags = [as_name(tag, "tags") for tag in _items(cells["tags"], "tags")]
    if len(tags) == 1 and tags[0].startswith("I") and not is_list(cells["tags"]):
        raise ValueError(
            "this row is one word, inside an entity. Give each sentence one row, or save the words "
            "as a CoNLL file, with an empty line after each sentence."
        )
    if len(tags) != len(tokens):
        raise ValueError("'tokens' and 'tags' differ in length, and each token needs one tag.")
    spans = [
        Span(ends[first] - len(tokens[first]), ends[past - 1], label)
        for first, past, label in entities_in(tags)
    ]
    return found | {"spans": _packed(spans)}


def entities_in(tags: list[str]) -> list[Span]:
    """In places among the tags. As in seqeval, an I that continues nothing begins an entity."""
    found: list[Span] = []
    is_open = False
    for place, tag in enumerate(tags):
        if tag == "O":
            is_open = False
            continue
        prefix, label = split_tag(tag)
        if is_open and prefix not in _OPENING and name_key(found[-1].label) == name_key(label):
            found[-1] = found[-1]._replace(end=place + 1)
        else:
            found.append(Span(place, place + 1, label))
        is_open = prefix not in _CLOSING
    return found


def split_tag(tag: str) -> tuple[str, str]:
    if tag[:1] not in _PREFIXES or tag[1:2] not in ("", "-", "_"):
        names = " Write the tags' names, and not their numbers." if tag.isdigit() else ""
        raise ValueError(f"a tag is not O, and not like B-Disease or I-Disease.{names}")
    return tag[0], tag[2:] or _UNTYPED


def _items(value: Any, name: str) -> list[Any]:
    """A table has them as a list in one cell, or with spaces between."""
    return as_list(value, name) if is_list(value) else as_text(value, name).split()


def _given(value: Any, text: str) -> list[Span]:
    spans = sorted(
        {_span(one, text) for one in as_list(value, "spans")} if is_filled(value) else ()
    )
    if any(one.end > other.start for one, other in pairwise(spans)):
        raise ValueError("two of the spans overlap, and a word can be in only one. Keep the outer.")
    return spans


def _span(given: Any, text: str) -> Span:
    quoted = None
    if isinstance(given, dict):
        quoted = given.get("text")
        given = [next((given[k] for k in keys if given.get(k) is not None), None) for keys in _KEYS]
    try:
        first, past, label = given
        start, end = int(as_name(first, "start")), int(as_name(past, "end"))
        [label] = label if isinstance(label, list) else [label]
    except (TypeError, ValueError):
        raise ValueError("each span needs a start, an end and one label.") from None
    inside = text[start:end]
    if not (0 <= start < end <= len(text) and inside.strip() and as_name(label, "label")):
        raise ValueError("a span is empty, has no label, or reaches outside the text.")
    if quoted and str(quoted).strip() != inside.strip():
        raise ValueError(
            "a span's text is not what stands at its place. Count characters from 0, and give as "
            "its end the first place past it."
        )
    start += len(inside) - len(inside.lstrip())
    return Span(start, start + len(inside.strip()), as_name(label, "label"))


def _packed(spans: list[Span]) -> str:
    return json.dumps(spans, ensure_ascii=False)
