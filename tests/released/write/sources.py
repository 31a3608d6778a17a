"""Jobs on each form of data, stopped in round 2. A reader that gives other rows, or a split that
moves one, would keep such a job from resuming."""

import csv
import shutil
import sys
from pathlib import Path

import openpyxl
import pyarrow as pa
from bench import HUB_MODEL, archive, rewinding, saved_recipe
from predictors import FEMAM, IMAGES, POINTS, PROMPTS, TEXTS, save_images
from pyarrow import parquet

from tests.support import labelled, tiny
from tests.support.in_process import MemoryGrid, run_job, serve

# Adam would turn the rounding of a gradient near zero into a whole step.
USUAL = {
    "partition": {"kind": "iid", "sites": 2},
    "method": {"name": "fedavg", "rounds": 2},
    "lora": {"rank": 2, "alpha": 4, "merge": "average"},
    "train": {"steps": 2, "batch_size": 8, "optimiser": "sgd", "learning_rate": 0.1},
}
LANGUAGE = {"task": {"model": HUB_MODEL}, "lora": USUAL["lora"] | {"targets": ["v_proj"]}}
NOTES = {"text": "Note text", "label": "Category", "group": "Patient ID"}
BY_HOSPITAL = {"partition": {"kind": "column", "column": "Hospital"}}


@archive
def sources():
    shutil.copy(labelled.OWN_TASK, "own_task.py")
    save_files()
    cases = {
        "workbook": TEXTS | BY_HOSPITAL | {"data": {"path": "notes.xlsx", "columns": NOTES}},
        "csv": TEXTS | {"data": {"path": "notes.csv", "columns": NOTES}},
        "test-file": TEXTS | {"data": {"path": "first.jsonl", "test_path": "rest.jsonl"}},
        "files-by-site": TEXTS | {"data": {"path": "hospitals"}},
        "conversations": LANGUAGE | {"data": {"path": "chats.jsonl"}},
        "languages": LANGUAGE
        | {"data": {"path": "rows.jsonl"}, "partition": {"kind": "language", "sites": 3}},
        "image-folder": IMAGES | {"partition": {"kind": "dirichlet", "sites": 2}},
        "parquet": PROMPTS
        | {
            "data": {"path": "images.parquet", "shots": 4},
            "method": {"name": "sdfed", "rounds": 2},
        },
        "levels": POINTS | {"method": FEMAM},
    }
    return {name: stopped(name, USUAL | tables) for name, tables in cases.items()}


@archive
def reread_sources():
    """Files that the released code accepted, and that are now read in another way."""
    texts, rows = labelled.texts(20), tiny.rows(15)
    lines = [f"{row['text']} fünf,{row['label']}\r\n" for row in texts]
    Path("western.csv").write_bytes("".join(["text,label\r\n", *lines]).encode("cp1252"))
    lines = [f'"{r["text"]}","{r["label"]}",{n if n % 9 else "NA"}\n' for n, r in enumerate(texts)]
    Path("from-r.csv").write_text("".join(['"text","label","group"\n', *lines]))
    respelt = [row | {"label": row["label"].title()} for row in texts[:9]]
    tiny.save_rows(Path("spellings.jsonl"), [*respelt, *texts[9:]])
    ids = [row | {"group": f"{'pP'[n % 2]}{n // 2}"} for n, row in enumerate(texts)]
    tiny.save_rows(Path("ids.jsonl"), ids)
    Path("splits").mkdir()
    tiny.save_rows(Path("splits/train.jsonl"), texts[:30])
    tiny.save_rows(Path("splits/test.jsonl"), texts[30:])
    chats = [chat(row) for row in rows]
    for one in chats:
        one["messages"][-1]["reasoning_content"] = "By the digits."
    tiny.save_rows(Path("reasoned.jsonl"), chats)
    cases = {
        "code-page": TEXTS | {"data": {"path": "western.csv"}},
        "missing-values": TEXTS | {"data": {"path": "from-r.csv"}},
        "label-spellings": TEXTS | {"data": {"path": "spellings.jsonl"}},
        "id-spellings": TEXTS | {"data": {"path": "ids.jsonl"}},
        "named-splits": TEXTS | {"data": {"path": "splits"}},
        "reasoning": LANGUAGE | {"data": {"path": "reasoned.jsonl"}},
    }
    return {name: stopped(name, USUAL | tables) for name, tables in cases.items()}


@archive
def methods():
    """Each keeps a state of its own at the sites or the coordinator. One is a user's own code."""
    shutil.copy(labelled.OWN_TASK, "own_task.py")
    # As an installed module, since a site's store would know a file by its path.
    Path("installed").mkdir()
    shutil.copy(labelled.OWN_TASK.with_name("own_method.py"), "installed/released_method.py")
    sys.path.append(str(Path("installed").absolute()))
    tiny.save_rows(Path("points.jsonl"), labelled.points(4, 40, groups=2))
    names = {name: name for name in ("scaffold", "ditto", "fedper", "fedyogi", "fesem", "fedcam")}
    names["own-method"] = "released_method:SparseMomentum"
    return {
        name: stopped(name, USUAL | POINTS | {"method": {"name": method, "rounds": 4}})
        for name, method in names.items()
    }


def save_files():
    texts = labelled.texts(20)
    # The smallest hospital has two patients, and so is left with no test rows.
    notes = [
        [row["text"], row["label"], 1000 + n // 2, "St Anne" if n < 4 else f"General {n // 32}"]
        for n, row in enumerate(texts)
    ]
    table = [[*NOTES.values(), "Hospital"], *notes]
    book = openpyxl.Workbook()
    for line in table:
        book.active.append(line)
    book.save("notes.xlsx")
    with Path("notes.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(table)
    tiny.save_rows(Path("first.jsonl"), texts[:45])
    tiny.save_rows(Path("rest.jsonl"), texts[45:])
    Path("hospitals").mkdir()
    tiny.save_rows(Path("hospitals/north.jsonl"), texts[:30])
    tiny.save_rows(Path("hospitals/south.jsonl"), texts[30:])

    rows = tiny.rows(15)
    tiny.save_rows(Path("rows.jsonl"), rows)
    tiny.save_rows(Path("chats.jsonl"), list(map(chat, rows, rows[1:])))
    save_images(Path("images"), labelled.images(15))
    parquet.write_table(pa.Table.from_pylist(labelled.images(15)), "images.parquet")
    tiny.save_rows(Path("points.jsonl"), labelled.points(4, 40, groups=2))


def chat(*rows):
    turns = [{"role": "system", "content": "Count."}]
    for row in rows:
        turns.append({"role": "user", "content": f"{row['instruction']} {row['input']}"})
        turns.append({"role": "assistant", "content": row["output"]})
    return {"messages": turns}


def stopped(name, tables):
    """After the first site's reply to the last round but one, or to round 2."""
    marked = []

    def watching(asked, message):
        reply = serve(message)
        if asked.round == max(2, tables["method"]["rounds"] - 1) and not marked:
            marked.append(mark())
        return reply

    with rewinding(name) as mark:
        twin = run_job(saved_recipe(name, **tables), Path(name).absolute(), MemoryGrid(1, watching))
        return {"sites": twin.summary["sites"], "metrics": twin.records}
