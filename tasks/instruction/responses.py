"""Finds a conversation's earlier responses in its prompt: in the text, then in the cut tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence

Span = tuple[int, int]  # the end is not part of it


def find_responses(
    prompt: str, outline: Sequence[str], contents: Mapping[int, str], ending: re.Pattern[str]
) -> dict[int, Span]:
    """Where in `prompt` each response stands, with its `ending`, by the number of its turn.

    A chat template may trim a response, remove its reasoning or leave it out, so its text is no
    guide. `outline` is the prompt written with each response's number in its place, and split
    there: text, number, text and so on. A response is whatever the prompt has between two texts.
    """
    spans, start = {}, len(outline[0])
    if not prompt.startswith(outline[0]):
        return {}
    for number, following in zip(map(int, outline[1::2]), outline[2::2], strict=True):
        content = contents[number]
        is_verbatim = prompt.startswith(content + following, start)
        end = start + len(content) if is_verbatim else prompt.find(following, start)
        if end < 0:  # what the template writes round a response depends on the response
            break
        closed = ending.match(prompt, end)
        spans[number] = start, closed.end() if closed else end
        start = end + len(following)
    return spans


def with_reasoning(span: Span, prompt: str, thought: str, closing: str) -> Span:
    """A response's span from the start of its reasoning, if the template has kept that."""
    start, end = span
    before = prompt[:start].rstrip().removesuffix(closing.strip()).rstrip()
    thought = thought.strip()
    return (len(before) - len(thought), end) if thought and before.endswith(thought) else span


def in_tokens(span: Span, token_ends: Sequence[int]) -> Span:
    """The tokens that hold any part of the span. Several may end at one character."""
    start, end = span
    last = max(bisect_right(token_ends, end), bisect_left(token_ends, end) + 1)
    return bisect_right(token_ends, start), min(last, len(token_ends))


def after_cut(spans: Mapping[int, Span], cut: Span) -> dict[int, Span]:
    """Once the tokens in `cut` are gone. A response is kept only with all of its request.

    Without that, the model would learn to make up what it was never told.
    """
    first, past = cut
    if first == past:
        return dict(spans)
    kept, asked_from = {}, 0
    for number, (start, end) in spans.items():
        if start < first:
            kept[number] = start, min(end, first)
        elif asked_from >= past:
            kept[number] = start - (past - first), end - (past - first)
        asked_from = end
    return kept
