import csv
import gzip
import io
import json
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from decimal import Decimal
from zipfile import ZipFile

import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, Features, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from fedloom.errors import InputError
from fedloom.recipe import DataSettings
from fedloom.recipe.loading import anchored
from tasks.columns import Columns
from tasks.data.formats import files, json_files, workbooks
from tasks.data.formats.json_files import MAX_NESTING
from tasks.data.rows.cells import MAX_ROW_CHARACTERS
from tasks.data.sources import read_splits
from tasks.instruction.task import InstructionTask

ROWS = [
    {"instruction": 'Say "NA"', "output": "NA", "input": "a,b;c\nd", "lang": "en", "group": "007"},
    {"instruction": "Datum", "output": "2021-03-05", "input": "", "lang": "sr-Latn", "group": "č"},
]


LABELLED = Columns.labelled("text", ["label"])


def read(path, columns=InstructionTask.columns, notes=None, **options):
    data = DataSettings(path=str(path), columns=columns.sources, **options)
    return read_splits(data, columns, ([] if notes is None else notes).append).rows.to_list()


def as_workbook(*sheets, formats=(), as_text=False, merged=()):
    book = Workbook()
    for number, lines in enumerate(sheets):
        sheet = book.create_sheet(f"S{number}") if number else book.active
        for line in lines:
            sheet.append(line)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    for cell in (cell for line in book.active for cell in line if as_text and cell.value):
        cell.data_type = "s"
    for cells in merged:
        book.active.merge_cells(cells)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def as_table(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, **dialect)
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
    "excel.txt": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "wrapped.json": lambda rows: json.dumps({"version": 2, "data": rows}).encode(),
    "indented.json": lambda rows: "".join(json.dumps(row, indent=1) for row in rows).encode(),
    "widest.csv": lambda rows: as_csv(rows).encode("utf-32"),
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).encode(),
    "declared.csv": lambda rows: ("sep=~\r\n" + as_csv(rows, "~")).encode("utf-8-sig"),
    "titled.csv": lambda rows: ("Ward 3, 4, 5, 6, 7, 8\n;;;;\n" + as_csv(rows, ";")).encode(),
    "joined.csv": lambda rows: b"".join(as_csv([row]).encode("utf-8-sig") for row in rows),
}
WORKBOOKS = {
    "rows.xlsx": lambda rows: as_workbook(as_table(rows), as_text=True),
    "macros.xlsm": lambda rows: as_workbook(as_table(rows), as_text=True),
    "titled.xlsx": lambda rows: as_workbook(
        [["Export"], [], *([None, *r] for r in as_table(rows))]
    ),
    "second.xlsx": lambda rows: as_workbook([["Notes", "on", "the", "rows"]], as_table(rows)),
}


@pytest.mark.parametrize("name", FILES | WORKBOOKS)
def test_every_format_gives_the_same_text(tmp_path, name):
    (tmp_path / name).write_bytes((FILES | WORKBOOKS)[name](ROWS))
    assert read(tmp_path / name) == ROWS


@given(st.text().filter(str.strip), st.text(), st.sampled_from(list(FILES)))
def test_any_text_survives(tmp_path_factory, output, context, name):
    rows = [ROWS[0] | {"output": output, "input": context}]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(FILES[name](rows))
    assert read(path) == rows


XML_TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"], include_characters="\n\t"))


@settings(max_examples=20)
@given(XML_TEXT.filter(str.strip), XML_TEXT)
def test_any_text_survives_a_workbook_and_parquet(tmp_path_factory, output, context):
    rows, folder = [ROWS[0] | {"output": output, "input": context}], tmp_path_factory.getbasetemp()
    (folder / "rows.xlsx").write_bytes(WORKBOOKS["rows.xlsx"](rows))
    parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    assert read(folder / "rows.xlsx") == read(folder / "rows.parquet") == rows


@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "windows.jsonl"])
def test_rows_and_line_numbers_do_not_depend_on_where_reading_pauses(tmp_path, monkeypatch, name):
    path = tmp_path / name
    for chunk in (1, 7, 50, 2**20):
        monkeypatch.setattr(json_files, "_CHUNK", chunk)
        path.write_bytes(FILES[name](ROWS * 3))
        assert read(path) == ROWS * 3
        path.write_bytes(FILES[name]([*ROWS, ROWS[0] | {"output": ""}]))
        line = {"rows.jsonl": 3, "array.json": 16, "windows.jsonl": 5}[name]
        with pytest.raises(InputError, match=f"line {line}: 'output' is empty"):
            read(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Kašalj već četiri dana", "windows-1250"),
        ("„groß“ für 5 €", "cp1252"),
        ("Привет", "windows-1251"),
        ("発熱", "shift_jis"),
        ("plain", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json.gz"])
def test_other_text_than_utf_8_is_read_only_as_its_owner_says(tmp_path, name, text, encoding):
    rows = [{"text": "a" * 500, "label": "a"}] * 40 + [{"text": text, "label": "b"}]
    content = (as_csv if name == "a.csv" else as_lines)(rows).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    place = "" if text == "plain" else f"line {41 + (name == 'a.csv')}: "
    with pytest.raises(InputError, match=rf"{place}.*not UTF-8.*data\.encoding.*--encoding"):
        read(tmp_path / name, LABELLED, skip_bad_rows=True)
    notes = []
    assert read(tmp_path / name, LABELLED, notes, encoding=encoding)[-1]["text"] == text
    assert not notes


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_setting(tmp_path, marked):
    (tmp_path / "a.csv").write_text("text,label\nč,a\n", marked)
    assert read(tmp_path / "a.csv", LABELLED, encoding="cp1252")[0]["text"] == "č"


def test_an_encoding_must_exist_and_suit_the_file(tmp_path):
    for name in ("ansi-ish", "hex", ""):
        with pytest.raises(ValueError, match="there is no encoding"):
            DataSettings(encoding=name)
    (tmp_path / "a.csv").write_text("text,label\nč,a\n", "cp1250")
    for encoding in ("ascii", "utf-16"):
        with pytest.raises(InputError, match=r"data\.encoding"):
            read(tmp_path / "a.csv", LABELLED, encoding=encoding)


def test_a_title_and_a_repeated_header_are_no_rows(tmp_path):
    notes = []
    (tmp_path / "a.csv").write_text("Ward,3\n\ntext,label,\na,b,\ntext,label,\nc,d,\n")
    assert [row["text"] for row in read(tmp_path / "a.csv", LABELLED, notes)] == ["a", "c"]
    assert notes == [f"{tmp_path}/a.csv: The header is on line 3, and what is above it is a title."]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        # As R's write.csv writes it, with and without row names.
        ('"instruction","input","output","group"\n"q",NA,"NA",NA', ("", "NA", "")),
        ('"","instruction","input","output","group"\n"1","a ""b"",\nc",NA,7,"NA"', ("", "7", "NA")),
        ('instruction; input; output; group\n"q"; NA; "a"; NULL', ("", "a", "")),
        ("instruction,input,output,group\nSodium?,NA,NA,NA", ("NA", "NA", "")),
        ('instruction,input,output,group\n"Sodium, briefly?",,NA,\\N', ("", "NA", "")),
    ],
)
def test_a_bare_na_is_missing_among_quoted_text_and_is_never_an_id(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    (row,) = read(tmp_path / "a.csv")
    assert (row["input"], row["output"], row["group"]) == expected


CELL = st.tuples(st.sampled_from(["NA", "a", 'b"', ",", "\r\n", '"NA"', "x,NA"]), st.booleans())


@given(st.lists(CELL, min_size=3, max_size=3))
def test_na_is_missing_exactly_where_it_has_no_quotes(tmp_path_factory, cells):
    cells = [(text, quoted or text != "NA") for text, quoted in cells]
    written = ['"{}"'.format(text.replace('"', '""')) if quoted else text for text, quoted in cells]
    path = tmp_path_factory.getbasetemp() / "r.csv"
    path.write_bytes(f'"a","b","c","text"\n{",".join(written)},"t"\n'.encode())
    (row,) = read(path, Columns(("text",), ("a", "b", "c"), ()))
    assert [row[name] for name in "abc"] == [text if quoted else "" for text, quoted in cells]


def test_bad_rows_are_left_out_and_counted_only_on_request(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,x\nb,\nc,secret,y\nd,NA\ne,y\n")
    with pytest.raises(InputError, match=r"line 3: 'label' is empty.*data\.skip_bad_rows"):
        read(tmp_path / "a.csv", LABELLED)
    notes = []
    rows = read(tmp_path / "a.csv", LABELLED, notes, skip_bad_rows=True)
    assert [row["text"] for row in rows] == ["a", "e"]
    assert notes == [f"{tmp_path}/a.csv: skip_bad_rows leaves out 3 rows. fedloom check says why."]
    (tmp_path / "a.csv").write_text("text,label\na,x\n")
    with pytest.raises(InputError, match="there is no column 'instruction' or 'output'"):
        read(tmp_path / "a.csv", skip_bad_rows=True)


@pytest.mark.thorough
def test_reading_a_file_imports_no_torch():
    code = "import sys, tasks.data.sources, tasks.data.inputs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_workbooks_cells_read_as_the_sheet_shows_them(tmp_path):
    values = [7, 1.5, 0.07, 0.1 + 0.2, 1.256, datetime(2021, 3, 5), True, "a_x000D_\nb"]
    shown = {"A2": "000", "A3": "0.00", "A4": "0%", "A6": "0.0"}
    lines = [["text", "label", "unread"], *([value, 1.0, "=1/0"] for value in values)]
    (tmp_path / "a.xlsx").write_bytes(as_workbook(lines, formats=shown))
    rows = read(tmp_path / "a.xlsx", LABELLED)
    expected = ["007", "1.50", "7%", "0.3", "1.256", "2021-03-05", "true", "a\r\nb"]
    assert [(row["text"], row["label"]) for row in rows] == [(text, "1") for text in expected]


@pytest.mark.parametrize("chunk", [7, 2**20])
def test_a_merged_cell_holds_for_all_its_rows(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(workbooks, "_CHUNK", chunk)
    lines = [["text", "label", "group"], [], ["a", "x", "P1"], ["b"], ["c", "y"], ["d", "y"]]
    merged = ["A1:A2", "B1:B2", "C1:C2", "B3:B4", "C3:C5"]
    (tmp_path / "a.xlsx").write_bytes(as_workbook(lines, merged=merged))
    rows = [" ".join(row.values()).split() for row in read(tmp_path / "a.xlsx", LABELLED)]
    assert rows == [["a", "x", "P1"], ["b", "x", "P1"], ["c", "y", "P1"], ["d", "y"]]


@pytest.mark.parametrize(
    "texts", [['"I fell', "fine", 'it is 5"'], ['"Ouch", he said', '"Quoted"']], ids=str
)
def test_quotes_in_tab_separated_text_swallow_no_row(tmp_path, texts):
    notes, lines = [], "".join(f"{text}\tx\n" for text in texts)
    (tmp_path / "a.tsv").write_text(f"Export\ntext\tlabel\n{lines}")
    assert [row["text"] for row in read(tmp_path / "a.tsv", LABELLED, notes)] == texts
    assert "double quotes are read as part of the text" in notes[0]


def test_columns_that_are_not_read_may_have_any_name(tmp_path):
    (tmp_path / "a.csv").write_text('Date,text,Date,label,"Ward, bed"\n1, a,2,b,3\n')
    assert [(row["text"], row["label"]) for row in read(tmp_path / "a.csv", LABELLED)] == [
        (" a", "b")
    ]


def test_a_formula_reads_as_its_saved_result_and_never_as_a_placeholder(tmp_path):
    made = ZipFile(io.BytesIO(as_workbook([["text", "label"], ["a", 0], ["b", "=1-1"], ["c", 3]])))

    def labels(awaits_calculation):
        with ZipFile(tmp_path / "a.xlsx", "w") as saved:
            for name in made.namelist():
                part = re.sub(rb"<v ?/>|<v></v>", b"<v>0</v>", made.read(name))
                flag = b'fullCalcOnLoad="1"'
                saved.writestr(name, part if awaits_calculation else part.replace(flag, b""))
        return [row["label"] for row in read(tmp_path / "a.xlsx", LABELLED)]

    assert labels(awaits_calculation=False) == ["0", "0", "3"]
    with pytest.raises(InputError, match="row 3: 'label' is a formula without a result"):
        labels(awaits_calculation=True)


@pytest.mark.parametrize("again", ["Text,LABEL", '\ufeff"text","label"'])
def test_the_header_of_a_joined_file_is_no_row(tmp_path, again):
    (tmp_path / "a.csv").write_text(f"text,label\ntext,text\n{again}\nlabel,b\n", "utf-8")
    assert [row["text"] for row in read(tmp_path / "a.csv", LABELLED)] == ["text", "label"]


def test_an_object_round_the_rows_may_be_longer_than_any_row(tmp_path):
    rows = [ROWS[0] | {"output": "a" * (MAX_ROW_CHARACTERS // 2)}] * 3
    (tmp_path / "a.json").write_text(json.dumps({"tags": ["a"], "data": rows, "by": {"a": 1}}))
    assert read(tmp_path / "a.json") == rows
    (tmp_path / "a.json").write_text(json.dumps({"data": [*ROWS, ROWS[0] | {"output": ""}]}))
    with pytest.raises(InputError, match="row 3 of 'data': 'output' is empty"):
        read(tmp_path / "a.json")


def test_a_link_is_read_by_its_own_ending(tmp_path):
    (tmp_path / "3f2a").write_text(as_lines(ROWS), "utf-8")
    (tmp_path / "rows.jsonl").symlink_to("3f2a")
    assert read(anchored(("data", "path"), "rows.jsonl", tmp_path)) == ROWS


def test_no_data_file_is_looked_for_on_the_hub(tmp_path):
    for ending in files._READERS:
        assert anchored(("data", "path"), f"a{ending}", tmp_path) == str(tmp_path / f"a{ending}")


def test_labels_agree_whatever_wrote_them(tmp_path):
    labels = ["1", "1.0", '" 1 "', r'"\u200b1\u00a0"']
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "a", "label": {v}}}\n' for v in labels))
    parquet.write_table(pa.table({"text": ["a"], "label": [1.0]}), tmp_path / "a.parquet")
    rows = read(tmp_path / "a.jsonl", LABELLED) + read(tmp_path / "a.parquet", LABELLED)
    parquet.write_table(
        pa.table({"text": ["a"], "label": [Decimal("1.00")]}), tmp_path / "b.parquet"
    )
    rows += read(tmp_path / "b.parquet", LABELLED)
    (tmp_path / "a.xlsx").write_bytes(
        as_workbook([["text", "label"], ["a", 1]], formats={"B2": "0.00"})
    )
    rows += read(tmp_path / "a.xlsx", LABELLED)
    assert [row["label"] for row in rows] == ["1"] * 7
    (tmp_path / "a.csv").write_text("text,label\na,250.0\nb,007\nc,cafe\u0301\n", "utf-8")
    assert [row["label"] for row in read(tmp_path / "a.csv", LABELLED)] == ["250.0", "007", "café"]


def test_a_number_has_one_text_and_anything_else_is_a_bad_row(tmp_path):
    columns = Columns(("age",), ("bmi",), ("age",), numbers=("age", "bmi"))
    (tmp_path / "a.csv").write_text("age;bmi\n5;-0.0\n5.0;NA\n 05;2.50\n5e0;\n")
    rows = [(row["age"], row["bmi"]) for row in read(tmp_path / "a.csv", columns)]
    assert rows == [("5", "0"), ("5", ""), ("5", "2.5"), ("5", "")]
    faults = {"high": "not 'high'", "2,5": "decimal point", "1e39": "within", '"nan"': "within"}
    for cell, message in faults.items():
        (tmp_path / "a.csv").write_text(f"age;bmi\n5;{cell}\n")
        with pytest.raises(InputError, match=f"line 2: 'bmi' must be a number.*{message}"):
            read(tmp_path / "a.csv", columns)


def test_class_numbers_become_their_names(tmp_path, monkeypatch):
    features = Features(text=Value("string"), label=ClassLabel(names=["no", "yes"]))
    stored = Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    stored.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(files, "load_dataset", lambda name, split: stored)
    for source in (tmp_path / "a.parquet", "org/rows"):
        assert [row["label"] for row in read(source, LABELLED)] == ["yes", "no"]


def test_columns_under_the_users_own_names(tmp_path):
    (tmp_path / "a.csv").write_text("Input,The Answer,Patient  ID\nq,a,7\n")
    names = {"instruction": "input", "output": "the_answer", "group": "patient id", "text": "x"}
    assert read(tmp_path / "a.csv", InstructionTask.columns.read_from(names)) == [
        {"instruction": "q", "output": "a", "input": "", "lang": "", "group": "7"}
    ]
    with pytest.raises(InputError, match=r"no column 'Patient', only .*data\.columns\.group"):
        read(tmp_path / "a.csv", InstructionTask.columns.read_from(names | {"group": "Patient"}))
    names["groups"] = names.pop("group")
    with pytest.raises(InputError, match=r"no column 'groups'\. Did you mean group"):
        read(tmp_path / "a.csv", InstructionTask.columns.read_from(names))


@pytest.mark.parametrize(
    ("name", "frame"), [("a.jsonl", '{"label": "a", "text": "%s"}'), ("a.csv", "label,text\na,%s")]
)
def test_a_row_may_be_very_long_but_not_endless(tmp_path, name, frame):
    path, text = tmp_path / name, "a" * (MAX_ROW_CHARACTERS - 200)
    path.write_text(frame % text)
    assert read(path, LABELLED)[0]["text"] == text
    path.write_text(frame % (text * 2))
    with pytest.raises(InputError, match="the row has more than 10,000,000 characters"):
        read(path, LABELLED)


def test_nesting_has_a_limit_that_brackets_in_text_do_not_count_towards(tmp_path):
    def nested(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        return f'{{"text": "\\"{"[" * 200}", "label": "a", "more": {inner}}}'

    (tmp_path / "a.jsonl").write_text(nested(MAX_NESTING))
    assert len(read(tmp_path / "a.jsonl", LABELLED)) == 1
    (tmp_path / "a.jsonl").write_text(nested(MAX_NESTING + 1))
    with pytest.raises(InputError, match="line 1: the row is nested more than 100 levels"):
        read(tmp_path / "a.jsonl", LABELLED)


def test_parquet_and_hub_data_sets(tmp_path, monkeypatch):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == ROWS
    hub = {("org/rows", "train"): Dataset.from_list(ROWS)}
    monkeypatch.setattr(files, "load_dataset", lambda name, split: hub[name, split])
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
        (
            "a.jsonl",
            GOOD.replace(b"b", "é".encode()) + GOOD.replace(b"b", b"\xe9"),
            "line 2: this is not UTF-8",
        ),
        ("a.jsonl", GOOD.replace(b"b", rb"\ud83d"), "line 1: .*the half of an emoji"),
        ("a.jsonl", b"```json\n" + GOOD, "line 1: .*Remove the lines with ```"),
        ("a.jsonl", GOOD + b"// more", "line 2: .*no comments"),
        ("a.jsonl", GOOD.replace(b'"', b"'"), "only straight double quotes"),
        ("a.jsonl", GOOD.replace(b'"b"', b"None"), "Write null"),
        ("a.jsonl", GOOD.replace(b"b", b"b\nc"), "write a line break as"),
        ("a.jsonl", GOOD.replace(b"}", b",}"), "a comma"),
        ("a.json", b'{"instruction": {"0": "a"}, "output": {"0": "b"}}', 'orient="records"'),
        ("a.jsonl", b"[1]", "a row must be an object"),
        ("a.jsonl", b"[" * 100_000, "nested more than"),
        ("a.json", b"[" + GOOD + b",", "ends before its last"),
        ("a.jsonl", GOOD[:-2] + b"\n" + GOOD, "line 1: not valid JSON"),
        ("a.jsonl", GOOD[:-2] + b', "output": "c"}', "the same name: 'output'"),
        ("a.jsonl", GOOD[:-2] + b', "Output": "c"}', "two columns have the same name"),
        ("a.csv", b"instruction,output,\nHello, you,Hi\n", "line 2: .*right of the last header"),
        ("a.csv", b"a,b\ninstruction,output\nq,a\n", "line 1: this stands above the header"),
        (
            "a.xlsx",
            as_workbook([["a", "b"], ["instruction", "output"]]),
            "row 1: this stands above",
        ),
        ("a.csv", b'"instruction","output"\n"q",NA\n', "'output' is NA without quotes"),
        ("a.csv", b"Export\nask,output\na,b\n", "line 3: .*only 'ask', 'output'.*data.columns"),
        ("a.csv", b"instruction,output\nq,a\noutput,instruction\n", "line 3: .*another order"),
        ("a.csv", as_workbook([["a"]]), "Correct its ending"),
        ("a.xlsx", GOOD, "as a workbook"),
        ("a.xlsx", as_workbook(as_table(ROWS), as_table(ROWS)), "'Sheet' and 'S1' all have"),
        ("a.xlsx", as_workbook([list(ROWS[0]), ["a", "b", "=A1"]]), "row 2: 'input' is a formula"),
        ("a.xlsx", as_workbook([list(ROWS[0]), ["a", "#NAME?"]]), "holds the error #NAME"),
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
