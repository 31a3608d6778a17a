"""A file to predict from."""

import json
from datetime import date

import pytest
from openpyxl import Workbook

from fedloom.errors import InputError
from tasks.base import Columns
from tasks.data.inputs import read_inputs

NOTES = Columns(("text",), (), ()).read_from({"text": "Note"})


def read(path, content=None, columns=NOTES, **options):
    if content is not None:
        path.write_text(content, options.get("encoding", "utf-8"))
    return [(one.cells, one.row) for one in read_inputs(str(path), columns, **options)]


def test_every_row_of_a_table_comes_back_with_every_column(tmp_path):
    content = ",ID,Note,ID\n0,007,č,x\n1,8, ,NA\n,,,\n\n3,9,b,\n,,,\n"
    assert read(tmp_path / "a.csv", content, encoding="cp1250") == [
        ({"(column 1)": "0", "ID": "007", "Note": "č", "ID (column 4)": "x"}, {"text": "č"}),
        ({"(column 1)": "1", "ID": "8", "Note": " ", "ID (column 4)": "NA"}, None),
        ({"ID": "", "Note": "", "ID (column 4)": ""}, None),
        ({"(column 1)": "3", "ID": "9", "Note": "b", "ID (column 4)": ""}, {"text": "b"}),
    ]


def test_a_blank_line_is_a_row_of_a_table_with_one_column(tmp_path):
    rows = [row for _, row in read(tmp_path / "a.csv", "Note\na\n\nb\n\n")]
    assert rows == [{"text": "a"}, None, {"text": "b"}]


def test_json_keeps_its_types(tmp_path):
    records = [{"id": 1, "Note": "a", "more": {"x": [1.5, True, None]}}, {"id": "2"}]
    found = read(tmp_path / "a.json", json.dumps(records))
    assert found == [(records[0], {"text": "a"}), (records[1], None)]


def test_a_workbooks_cells_can_be_written_as_json(tmp_path):
    book = Workbook()
    for line in (["Note", "ID", "Seen", "Sum"], [None, 7, date(2021, 3, 5), "#REF!"]):
        book.active.append(line)
    book.save(tmp_path / "a.xlsx")
    cells = {"Note": "", "ID": 7, "Seen": "2021-03-05", "Sum": None}
    assert read(tmp_path / "a.xlsx") == [(cells, None)]


def test_a_blank_conversation_has_no_row(tmp_path):
    asking = Columns(("instruction",), (), ())
    records = [{"messages": []}, {"messages": [{"role": "user", "content": "q"}]}]
    found = read(tmp_path / "a.json", json.dumps(records), asking)
    assert [row for _, row in found] == [None, {"instruction": "q"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Body,ID\na,1", "no column 'Note'"),
        ("Note,ID\na,1,2", "line 2: 3 cells"),
        ("Note", "no rows"),
    ],
)
def test_any_other_fault_refuses_the_file(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", content)
