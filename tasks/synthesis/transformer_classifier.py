"""The judge of synthetic text on request: a pretrained encoder, tuned in full on that text."""

import math
import random
from collections.abc import Sequence

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification, get_linear_schedule_with_warmup

from fedloom.recipe import SiteRecipe
from tasks.models.pretrained import Pretrained
from tasks.synthesis.word_classifier import CodedText

_PASSES, _BATCH_ROWS, _LEARNING_RATE = 3, 16, 5e-5
_MIN_STEPS = 60  # a small set gets more passes, or it would be judged by an untrained head


def transformer_logits(
    files: Pretrained,
    recipe: SiteRecipe,
    train: Sequence[CodedText],
    test: Sequence[CodedText],
    device: str,
) -> torch.Tensor:
    def logits(texts: Sequence[CodedText]) -> torch.Tensor:
        inputs = files.tokenizer(
            [one.text for one in texts],
            padding=True,
            truncation=True,
            max_length=min(recipe.task.max_tokens, files.tokenizer.model_max_length),
            return_tensors="pt",
        )
        found: torch.Tensor = model(**inputs.to(device)).logits.cpu()
        return found

    steps = max(_MIN_STEPS, _PASSES * math.ceil(len(train) / _BATCH_ROWS))
    chooser = random.Random(recipe.seed)
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        model, _ = files.weights(
            AutoModelForSequenceClassification,
            num_labels=max(2, len(recipe.task.labels)),
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
        files.tell_padding(model)
        model.to(device).train()
        optimiser = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
        schedule = get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
        for _ in range(steps):
            batch = chooser.sample(train, min(_BATCH_ROWS, len(train)))
            cross_entropy(logits(batch), torch.tensor([one.code for one in batch])).backward()
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
    model.eval()
    with torch.no_grad():
        return torch.cat(
            [logits(test[n : n + _BATCH_ROWS]) for n in range(0, len(test), _BATCH_ROWS)]
        )
