"""synthetic.jsonl and pool.jsonl: texts with their codes, in the columns of the job's input."""

import json
from collections.abc import Sequence

from fedloom.recipe import Recipe
from fedloom.storage.files import write_atomically
from server_app.outputs.folder import OutputFolder
from tasks.data.labels import Labels
from tasks.synthesis.word_classifier import CodedText


def write_texts(
    output: OutputFolder, recipe: Recipe, synthetic: Sequence[CodedText], pool: Sequence[CodedText]
) -> None:
    labels, names = Labels(recipe.task), recipe.data.columns
    for path, texts in ((output.pool, pool), (output.synthetic, synthetic)):
        rows = ({"text": one.text} | labels.cells(one.code) for one in texts)
        named = ({names.get(column, column): cell for column, cell in row.items()} for row in rows)
        write_atomically(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in named))
