import csv
import io

from hypothesis import given
from hypothesis import strategies as st
from openpyxl import load_workbook

from fedloom.report.spreadsheets import as_csv, as_workbook


@given(st.lists(st.text('a1=+@;,"\r\n\t ', min_size=1), min_size=1))
def test_any_text_stays_one_cell_of_a_csv_file_and_no_formula(texts):
    written = as_csv([], [{"note": text} for text in texts])
    _, *cells = [cell for (cell,) in csv.reader(io.StringIO(written, newline=""))]
    assert [cell.replace("'", "") for cell in cells] == texts
    assert not any(cell.lstrip(" ").startswith(("=", "+", "@")) for cell in cells)


def test_a_workbook_keeps_every_digit_of_a_long_id():
    rows = [{"id": 1234567890123456789, "count": 12}]
    sheet = load_workbook(io.BytesIO(as_workbook([], rows))).active
    assert [cell.value for cell in sheet[2]] == ["1234567890123456789", 12]
