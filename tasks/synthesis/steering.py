"""Steers a generator until it uses each code's words as often as the sites' rows do.

A word's logit rises by the logarithm of how much more often it is wanted than the generator would
write it, which is iterative scaling. The generator still decides where in a text the word fits.
All of it is post-processing of the noisy counts.
"""

from collections.abc import Sequence
from statistics import NormalDist, fmean

import torch
from scipy.stats import poisson
from torch import Tensor

from tasks.synthesis.sampling import Adjust
from tasks.synthesis.vocabulary import Vocabulary, places_of, row_weights

_FALSE_WORDS = 0.2  # that noise alone brings a code, in each of the two searches
_FALSE_ALARM = 1e-5  # the chance that noise alone is taken for enough words to steer by
_LEAST_COUNT = 2.0  # without noise too, so that no one row's word is asked for
_BORROWED_TEXTS = 2  # a code with few texts so far goes by those of all codes
_MOST_SHIFT = 14.0


def clear_counts(counts: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """The words that stand out from the noise, and for which codes each of them does.

    A word that stands out somewhere is one of few, so for the other codes a lower bar will do.
    """

    def bar(words: int, noise: float) -> float:
        return max(-NormalDist().inv_cdf(_FALSE_WORDS / max(words, 1)) * noise, _LEAST_COUNT)

    codes, words = counts.shape
    in_one = (counts > bar(words, deviation)).any(dim=0)
    in_all = counts.sum(dim=0) > bar(words, deviation * codes**0.5)
    found = (in_one | in_all).nonzero()[:, 0]
    return found, counts[:, found] > bar(len(found), deviation)


def most_by_chance(codes: int) -> int:
    """The most words that noise alone makes stand out, but for a false alarm."""
    return int(poisson.isf(_FALSE_ALARM, _FALSE_WORDS * (codes + 1)))


class Steering:
    def __init__(
        self, vocabulary: Vocabulary, counts: Tensor, deviation: float, units: Tensor
    ) -> None:
        """`counts` are by code and word with noise of that `deviation`, from `units` by code."""
        found, is_clear = clear_counts(counts, deviation)
        per_row = vocabulary.weights[found] * units.clamp(min=1)[:, None]
        counts = counts[:, found].clamp(min=0)
        # A count that is lost in the noise still says that the word is not common.
        self._least = (counts * is_clear / per_row).float()
        self._most = ((counts + max(deviation, 1) * ~is_clear) / per_row).float()
        is_steered = torch.isin(vocabulary.word_of_token, found)
        self._tokens = vocabulary.tokens[is_steered]
        self._words = torch.searchsorted(found, vocabulary.word_of_token[is_steered])
        self._places = places_of(vocabulary.numbers)
        self._unsteered = torch.zeros_like(self._least)  # how often the generator would write each
        self._written = torch.zeros(len(counts))
        self._factors: list[float] = []
        self.words = len(found)
        self.is_all_noise = self.words <= (most_by_chance(len(counts)) if deviation else 0)

    def for_batch(self, codes: Sequence[int]) -> tuple[Adjust, Tensor]:
        """What adjusts the logits, and the tensor that it fills for `learn`."""
        shifts, of_text, seen = self._shifts(), torch.tensor(codes), torch.zeros_like(self._least)
        is_used = torch.zeros(len(codes), self.words, dtype=torch.bool)

        def adjust(logits: Tensor, texts: Tensor, last_tokens: Tensor | None) -> Tensor:
            if last_tokens is not None:
                rows, places = (last_tokens[:, None] == self._tokens).nonzero().unbind(dim=1)
                is_used[texts[rows], self._words[places]] = True
            is_open = ~is_used[texts][:, self._words]  # a word counts once in a text
            shift = shifts[of_text[texts]][:, self._words] * is_open
            tokens = self._tokens.to(logits.device)
            logits = logits.float().index_add(1, tokens, shift.to(logits.device))
            chances = logits.softmax(dim=1)[:, tokens].cpu() * is_open / shift.exp()
            by_word = torch.zeros(len(texts), self.words).index_add_(1, self._words, chances)
            seen.index_add_(0, of_text[texts], by_word)
            return logits

        return adjust, seen

    def learn(self, codes: Sequence[int], texts: Sequence[str | None], seen: Tensor) -> None:
        self._unsteered += seen
        self._written += torch.tensor(codes).bincount(minlength=len(self._written))
        self._factors += [row_weights(text, self._places)[1] for text in texts if text]

    def _shifts(self) -> Tensor:
        if not self._factors:
            return torch.zeros_like(self._least)
        of_all = self._unsteered.sum(dim=0) / self._written.sum()
        texts = self._written[:, None] + _BORROWED_TEXTS
        usual = ((self._unsteered + _BORROWED_TEXTS * of_all) / texts).clamp(min=1e-12)
        # The sites scaled their rows down, by about as much as these texts would be.
        least, most = (bound / fmean(self._factors) for bound in (self._least, self._most))
        wanted = usual.clamp(least, most).clamp(max=1)
        return (wanted / usual).log().clamp(-_MOST_SHIFT, _MOST_SHIFT)
