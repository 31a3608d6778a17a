import csv
import gzip
import io
import json
from collections import Counter

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from tasks.data import formats
from tasks.data.reading import read_rows
from tasks.instruction.task import InstructionTask

ROWS = [
    {"instruction": 'Say "NA"', "output": "NA", "input": "a,b;c\nd", "lang": "en", "group": "007"},
    {"instruction": "Datum", "output": "2021-03-05", "input": "", "lang": "sr-Latn", "group": "č"},
]


def read(path):
    return read_rows(str(path), InstructionTask.columns).to_list()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FILES = {
    "rows.jsonl": lambda rows: as_lines(rows).encode(),
    "rows.JSONL.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "windows.jsonl": lambda rows: as_lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda rows: as_lines(rows).encode("utf-16"),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "array.jsonl": lambda rows: json.dumps(rows).encode(),
    "lines.json": lambda rows: as_lines(rows).encode(),
    "rows.csv": lambda rows: as_csv(rows).encode(),
    "semicolons.csv": lambda rows: as_csv(rows, ";").encode("utf-8-sig"),
    "rows.tsv": lambda rows: as_csv(rows, "\t").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name](ROWS))
    assert read(tmp_path / name) == ROWS


@given(st.text().filter(str.strip), st.text(), st.sampled_from(list(FILES)))
def test_any_text_survives(tmp_path_factory, output, context, name):
    rows = [ROWS[0] | {"output": output, "input": context}]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(FILES[name](rows))
    assert read(path) == rows


def test_parquet_and_hub_data_sets(tmp_path, monkeypatch):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == ROWS
    hub = {("org/rows", "train"): Dataset.from_list(ROWS)}
    monkeypatch.setattr(formats, "load_dataset", lambda name, split: hub[name, split])
    assert read("org/rows") == ROWS
    with pytest.raises(InputError, match="'org/other' is no file or folder here"):
        read("org/other")


def test_a_space_after_each_comma_is_not_part_of_the_text(tmp_path):
    (tmp_path / "rows.csv").write_text('instruction, output\nGreet, "Hello, you"\n')
    assert read(tmp_path / "rows.csv")[0]["output"] == "Hello, you"


def test_headers_tags_nulls_and_numbers(tmp_path):
    line = '{" Instruction": "Price?", "OUTPUT": 1.50, "input": null, "lang": "SR_latn", "x": []}'
    (tmp_path / "rows.jsonl").write_text(line)
    assert read(tmp_path / "rows.jsonl") == [
        {"instruction": "Price?", "output": "1.50", "input": "", "lang": "sr-Latn", "group": ""}
    ]


GOOD = b'{"instruction": "a", "output": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b"\n{oops\n", "line 3: not valid JSON"),
        ("a.jsonl", GOOD + b'{"instruction": "a"}', "line 2: there is no column 'output'"),
        ("a.jsonl", b'{"instruction": "a", "output": null}', "line 1: 'output' is empty"),
        ("a.jsonl", b'{"instruction": "a", "output": ["b"]}', "'output' must be text, not list"),
        ("a.jsonl", GOOD + GOOD.replace(b"b", b"\xe9"), "line 2: 'output' is not valid UTF-8"),
        ("a.jsonl", b"[1]", "a row must be an object"),
        ("a.jsonl", b"[" * 100_000, "Cannot read"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-9], "Cannot read"),
        ("a.csv", b'instruction,output\n"a\nb",c\nd,e,f\n', "line 4: 3 cells"),
        ("a.csv", b'instruction,output\na,"b\n', "line 2: not valid CSV"),
        ("a.csv", b"instruction,output,Output\na,b,c\n", "two columns have the same name"),
        ("a.parquet", GOOD, "as Parquet"),
        ("a.docx", GOOD, "Cannot tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path / name)
    assert name in str(refusal.value)


def test_the_built_in_rows_are_parallel_in_eight_languages():
    rows = read("builtin:cldr")
    assert set(Counter(row["group"] for row in rows).values()) == {8}
    germany = {row["lang"]: row["output"] for row in rows if row["group"] == "country-DE"}
    assert germany == {
        "en": "Germany",
        "es": "Alemania",
        "de": "Deutschland",
        "ca": "Alemanya",
        "da": "Tyskland",
        "sr": "Nemačka",
        "hr": "Njemačka",
        "eu": "Alemania",
    }
