"""A site's key pair, and the first draft of the file that its owner then keeps."""

import json
from collections.abc import Sequence
from pathlib import Path

from fedloom import keys
from fedloom.catalog import METHODS
from fedloom.files import write_atomically, write_secret

KEY_NAME, PUBLIC_KEY_NAME = "site.key", "site.pub"

_TEMPLATE = """\
# This file belongs to the site, and no request can widen it. Relative paths start here.
# Check it with `fedloom doctor`, then join with `fedloom site`.

name = {name}
coordinator = {address}
role = "strong"       # "weak": it trains no model, and only votes on synthetic text
device = "auto"       # the first GPU, if any. Or "cpu", "cuda:1", or ["cuda:0", "cuda:1"]
# four_bit = true     # a quarter of the memory for a language model's frozen weights
# threads = 8         # absent: one per core
# state = "state"     # the site's store, ledger and audit log: keep it, and back it up

# A job names a data set, "default" unless its recipe sets data.name. Add as many as you offer.
[data.default]
path = "rows.jsonl"
# test_path = "test.jsonl"    # absent: test rows are split from path
# columns = {{ text = "note", label = "diagnosis" }}    # your own names for a task's columns
# label_columns = ["label"]   # the only ones that a job may take its labels from
# subgroups.sex = ["f", "m"]  # a column that test scores may be divided by, and its values

# Differential privacy for this data set. Without these keys, a job may do without it.
# `fedloom ledger` shows what has been spent.
[data.default.privacy]
split_key = {split_key}  # decides the splits: pick your own before the first job, and keep it
# required = true             # refuse jobs that are not private; a cap implies it
# epsilon_cap = 10.0          # for all jobs together
# delta = 1e-5                # at which the spend is computed
# unit = "patient_id"         # the column that names the patient; absent: each row by itself
# declared_size = 5000        # a public, rounded number of training units; absent: noised
# public_splits = ["test"]    # rows in these splits are NOT protected, and get exact scores

[allow]
# Add a method of your own, installed here, as "my_method:MyMethod".
methods = {methods}
models = {models}
max_reply_mb = 1000
# tasks = ["my_task:MyTask"]  # tasks of your own, installed here, that a job may import

# Without access to the model hub, keep a copy of each model in a folder.
[model_folders]
# {example} = "/models/copy"
"""


def site_file_text(name: str, address: str, models: Sequence[str], split_key: int) -> str:
    values = {
        "name": name,
        "address": address,
        "split_key": split_key,
        "methods": [method for method, traits in METHODS.items() if not traits.pools_rows],
        "models": list(models),
        "example": models[0] if models else "org/model",
    }
    # A JSON string or list of strings is also TOML.
    return _TEMPLATE.format(**{k: json.dumps(v, ensure_ascii=False) for k, v in values.items()})


def key_pair(folder: Path) -> keys.PublicKey:
    """That of the private key in `folder`, which is made if there is none."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / KEY_NAME).exists():
        write_secret(folder / KEY_NAME, keys.private_text(keys.new_key()))
    public = keys.read_private_key(folder / KEY_NAME).public_key()
    write_atomically(folder / PUBLIC_KEY_NAME, keys.public_text(public) + "\n")
    return public
