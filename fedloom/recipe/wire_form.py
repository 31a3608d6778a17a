"""The form in which a job's settings travel, which no later release may change.

A site knows a repeated request by its digest. If a new key changed that, an open private job would
be charged twice, and a site that is not yet upgraded would reject the key. So a key that came after
format 1 travels only in a job that gave it another value than its default. Its default must
therefore mean "as before".
"""

from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

# By the table's name, in the order in which a digest covers them. Never edit these.
_FORMAT_1 = {
    "": "version job site stage round action options recipe model basis turns",
    "model": "weights tokenizer",
    "recipe": "seed task data method lora train synthesis prompt eval privacy",
    "task": "kind model revision site_models max_tokens templates label_columns labels multiline "
    "image_size tune",
    "data": "name validation_share test_share max_train_rows shots",
    "method": "name rounds weights check_every patience min_delta best mu levels clusters "
    "global_share personal_share min_gain personal_mu rho adapt_rate adapt_steps server_rate trim "
    "malicious options",
    "lora": "rank alpha dropout targets merge site_ranks",
    "train": "steps batch_size optimiser learning_rate momentum weight_decay clip_norm "
    "micro_batch_tokens",
    "synthesis": "pool keep_share neighbours selection embedder strong_sites_vote site_scores "
    "profile_share vote_share temperature top_k top_p",
    "prompt": "words start length local_length site_lengths projector dominant stretch separate "
    "margin mix_global",
    "eval": "max_rows test_rows subgroup metrics max_new_tokens bertscore_model bertscore_layer "
    "classifier tagger",
    "privacy": "epsilon delta unit sample_rate clip_norm max_loss statistics_share",
}


def starting_form(recipe: BaseModel) -> dict[str, Any]:
    """For a new job. Once it is validated again, a recipe keeps this form."""
    return _form(recipe, "recipe", recipe.model_dump(exclude_defaults=True))


def without_new_defaults(recipe: BaseModel, **options: Any) -> dict[str, Any]:
    """Its tables for a file, which a site that is not yet upgraded may have to read."""
    tables = recipe.model_dump(exclude_none=True, **options)
    for name in tables.keys() & _FORMAT_1.keys() - {"data"}:
        for key, field in type(getattr(recipe, name)).model_fields.items():
            if key not in _FORMAT_1[name].split() and tables[name].get(key) == field.default:
                tables[name].pop(key, None)
    return tables


def header_text(instructions: BaseModel) -> str:
    return to_json(_without_nulls(_as_stated(instructions))).decode()


def digested_text(instructions: BaseModel) -> str:
    """Without what may differ in a repeated request: the patch release, and the last round."""
    form = _as_stated(instructions)
    del form["version"], form["recipe"]["method"]["rounds"]
    return to_json(form).decode()


def _as_stated(instructions: BaseModel) -> dict[str, Any]:
    return _form(instructions, "", instructions.model_dump(exclude_unset=True))


def _form(table: BaseModel, name: str, stated: dict[str, Any]) -> dict[str, Any]:
    """All of format 1's keys, and then the later ones that are `stated`."""
    first = _FORMAT_1.get(name, "").split()
    form = {}
    for key in [*first, *sorted(stated.keys() - first)]:
        if isinstance(value := getattr(table, key), BaseModel):
            form[key] = _form(value, key, stated.get(key, {}))
        elif value is not None or key in first:  # a header has no nulls, so a site would not know
            form[key] = to_jsonable_python(value)
    return form


def _without_nulls(form: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in form.items()
        if value is not None
    }
