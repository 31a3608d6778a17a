"""The model card of a classifier's adapter, whose PEFT files say nothing of its labels."""

from collections.abc import Sequence
from pathlib import Path

from fedloom.recipe import TaskSettings

_CARD = """\
---
library_name: peft
pipeline_tag: {kind}
---

# A classifier trained with Fedloom

This folder holds a LoRA adapter and a head with {count} outputs. `fedloom predict` runs it, and
`fedloom export --merged` makes one model of it. To load it with PEFT alone, run this in the folder:

```python
import torch
import transformers
from peft import PeftModel

name, revision = {model!r}, {revision!r}
labels = {labels!r}
{loading}
model = PeftModel.from_pretrained(base, ".").eval()
```

Then classify:

```python
{predicting}
```
"""
_LOADING = """\
base = transformers.{auto_class}.from_pretrained(
    name,
    revision=revision,
    dtype="float32",
    id2label=dict(enumerate(labels)),
    label2id={{label: number for number, label in enumerate(labels)}},
    ignore_mismatched_sizes=True,  # the adapter brings its own head
)"""


def loading_lines(auto_class: type) -> str:
    return _LOADING.format(auto_class=auto_class.__name__)


def write_model_card(
    folder: Path, task: TaskSettings, labels: Sequence[str], loading: str, predicting: str
) -> None:
    """The `loading` lines set `base`. Users' names appear only as literals."""
    card = _CARD.format(
        kind=task.kind,
        count=len(labels),
        model=task.model,
        revision=task.revision,
        labels=list(labels),
        loading=loading.strip(),
        predicting=predicting.strip(),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
