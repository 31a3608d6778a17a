"""Private synthetic text (arXiv 2603.07027) at the site.

Every site counts its rows by control code. A strong site trains the generator, as in FedAvg. A
voting site counts its words by code, and lets each row choose the candidates of its own code that
are most like it.

Leaves the site: its role, the noisy counts, and the noisy votes or trained factors or both.
Departures: the words; and candidates arrive as vectors, so a weak site need not embed the pool.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch

from client_app.gate.errors import SiteError
from client_app.methods import steps
from client_app.methods.neighbours import nearest
from client_app.privacy.units import or_none
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request
from fedloom.methods.dp_vote import PROFILE, VOTE, WORDS
from tasks.synthesis.embedder import KEY, Embedder
from tasks.synthesis.vocabulary import MOST_CELLS, places_of, row_weights
from tasks.synthesis.word_classifier import CodedText, WordClassifier

_CODE = attrgetter("code")


def profile(site: Site, request: Request) -> Answer:
    # The models that the job will need are looked at before anything is spent.
    if site.role == "strong":
        site.task.dummy_examples()
    if site.recipe.synthesis.votes_as(site.role):
        _embedder(site, request)
    texts = site.rows_for(WordClassifier(site.recipe))
    codes = len(site.recipe.task.labels)
    counts = texts.noisy_tally(PROFILE, lambda rows: _codes(rows)[:, None], codes, 1, _CODE)
    return Answer(upload={"counts": counts}, role=site.role)


def train(site: Site, request: Request) -> Answer:
    return steps.train_and_upload(site, request.tensors)


def count_words(site: Site, request: Request) -> Answer:
    words, codes = request.tensors["words"], len(site.recipe.task.labels)
    if WORDS not in site.recipe.plan(site.role).statistics:
        raise SiteError(Failure.BAD_REQUEST, "this site counts no words in this job")
    if (words.dtype, words.ndim) != (torch.long, 1) or codes * len(words) > MOST_CELLS:
        raise SiteError(Failure.BAD_REQUEST, f"words of shape {tuple(words.shape)}")
    places = places_of(words)

    def cells(row: CodedText) -> dict[int, float]:
        weights, _ = row_weights(row.text, places)
        return {row.code * len(words) + place: weight for place, weight in weights.items()}

    texts = site.rows_for(WordClassifier(site.recipe))
    return Answer(upload={WORDS: texts.noisy_cells(WORDS, cells, codes * len(words))})


def vote(site: Site, request: Request) -> Answer:
    if not site.recipe.synthesis.votes_as(site.role):
        raise SiteError(Failure.BAD_REQUEST, "a strong site does not vote in this job")
    embedder = _embedder(site, request)
    candidates, codes = request.tensors["vectors"], request.tensors["codes"]
    texts, picks = site.rows_for(WordClassifier(site.recipe)), site.recipe.synthesis.neighbours
    # Checked without rows, so that a malformed request fails alike whatever the site holds.
    _require_comparable(embedder.embed([]), candidates, codes)

    def choose(rows: Sequence[CodedText]) -> torch.Tensor:
        vectors = _vectors(embedder, [row.text for row in rows], texts.shares_passes)
        return nearest(vectors, _codes(rows), candidates, codes, picks)

    return Answer(upload={"votes": texts.noisy_tally(VOTE, choose, len(codes), picks, _CODE)})


def score(site: Site, request: Request) -> Answer:
    """Scores a classifier that the coordinator has trained on synthetic text."""
    site.rows_for(WordClassifier(site.recipe)).score(request.tensors)
    return Answer()


def _embedder(site: Site, request: Request) -> Embedder:
    files = site.model_files(site.recipe.synthesis.embedder, KEY)
    own = Embedder(files, site.device)
    if own.digest != request.instructions.options["embedder"]:
        raise SiteError(Failure.OTHER_EMBEDDER, f"its copy is in {files.folder}")
    return own


def _codes(rows: Sequence[CodedText]) -> torch.Tensor:
    return torch.tensor([row.code for row in rows], dtype=torch.long)


def _vectors(embedder: Embedder, texts: list[str], together: bool) -> torch.Tensor:
    """A text that cannot be embedded gets zeros, since an error would tell of it."""
    if (vectors := or_none(embedder.embed, texts, together)) is not None:
        return vectors
    zeros = torch.zeros(1, embedder.embed([]).shape[1])
    alone = (or_none(embedder.embed, [text]) for text in texts)
    return torch.cat([zeros if vector is None else vector for vector in alone])


def _require_comparable(own: torch.Tensor, candidates: torch.Tensor, codes: torch.Tensor) -> None:
    is_typed = (candidates.dtype, codes.dtype, codes.ndim) == (torch.float16, torch.long, 1)
    if not is_typed or candidates.shape != (len(codes), own.shape[1]):
        raise SiteError(Failure.BAD_REQUEST, f"candidates of shape {tuple(candidates.shape)}")


ACTIONS = {"profile": profile, "train": train, "words": count_words, "vote": vote, "score": score}
