"""Holds a job to the bounds in a site's [allow] table."""

from client_app.gate.errors import SiteError
from client_app.gate.min_rows import lasting_steps
from client_app.gate.site_file import Limits
from fedloom.messages import Failure
from fedloom.methods.head import HEAD_BATCH
from fedloom.recipe import SiteRecipe


def require_within(limits: Limits, recipe: SiteRecipe) -> None:
    """By the recipe alone, so that a job is refused at its first request."""
    train, method = recipe.train, recipe.method
    steps = limits.max_steps if train.epochs and not recipe.privacy else train.steps  # or fewer
    require_steps(limits, max(steps, recipe.plan().most_steps))
    _at_most(method.rounds + train.head_rounds, limits.max_rounds, Failure.TOO_MANY_ROUNDS)
    batch_size = max(train.batch_size, HEAD_BATCH if train.head_rounds else 0)
    _at_most(batch_size, limits.max_batch_size, Failure.BATCH_TOO_LARGE)
    _at_most(recipe.lora.rank, limits.max_rank, Failure.RANK_TOO_HIGH)
    _at_most(recipe.task.image_size, limits.max_image_size, Failure.IMAGE_TOO_LARGE)
    lengths = (recipe.task.max_tokens, recipe.eval.max_new_tokens, *recipe.prompt.all_lengths)
    _at_most(max(*lengths, train.micro_batch_tokens or 0), limits.max_tokens, Failure.TOO_LONG)
    if recipe.privacy:
        return
    rows = {
        "a round's batches": train.batch_size * lasting_steps(steps, train, method.mu),
        "data.max_train_rows": recipe.data.max_train_rows,
        "eval.max_rows": recipe.eval.max_rows,
        "eval.test_rows": recipe.eval.most_test_rows,
    }
    for key, count in rows.items():
        if count is not None and count < limits.min_rows:
            raise SiteError(Failure.TOO_FEW_ROWS, f"{key}: {count}, and not {limits.min_rows}")


def require_steps(limits: Limits, steps: int) -> None:
    _at_most(steps, limits.max_steps, Failure.TOO_MANY_STEPS)


def _at_most(asked: int, bound: int, failure: Failure) -> None:
    if asked > bound:
        raise SiteError(failure, f"{asked:,} were asked for, and the bound is {bound:,}")
