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
from peft import PeftModel
from transformers import {auto_class}

name, revision = {model!r}, {revision!r}
labels = {labels!r}
base = {auto_class}.from_pretrained(
    name,
    revision=revision,
    dtype="float32",
    id2label=dict(enumerate(labels)),
    label2id={{label: number for number, label in enumerate(labels)}},
    ignore_mismatched_sizes=True,  # the adapter brings its own head
)
model = PeftModel.from_pretrained(base, ".").eval()
```

Then classify:

```python
{inputs}
probabilities = model(**inputs).logits.softmax(dim=1)[0]
print(model.config.id2label[int(probabilities.argmax())])
```
"""


def write_model_card(
    folder: Path, task: TaskSettings, auto_class: type, labels: Sequence[str], inputs: str
) -> None:
    """`inputs` are lines that set a variable of that name. Users' names appear only as literals."""
    card = _CARD.format(
        kind=task.kind,
        count=len(labels),
        auto_class=auto_class.__name__,
        model=task.model,
        revision=task.revision,
        labels=list(labels),
        inputs=inputs.strip(),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
