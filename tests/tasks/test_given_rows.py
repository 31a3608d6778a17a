"""What `data.path` and `data.test_path` give: splits, sites and labels."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value
from PIL import Image

from fedloom.errors import InputError
from fedloom.recipe.data import DataSettings
from tasks.columns import Columns
from tasks.data.reading import with_mapping
from tasks.data.sources import SITE_COLUMN, is_by_site, read_splits

TEXTS = Columns.labelled("text", ["label"])
IMAGES = Columns.labelled("image", ["label"], is_image=True)


@pytest.fixture
def write(tmp_path):
    """An image holds its own name, and so does the row of a data file, unless text is given."""

    def write_files(*names, texts=()):
        for name, text in (dict.fromkeys(names) | dict(texts)).items():
            path, row = tmp_path / name, {"text": name, "label": "a"}
            path.parent.mkdir(parents=True, exist_ok=True)
            if text is not None:
                path.write_text(text, "utf-8")
            elif path.suffix == ".png":
                Image.frombytes("L", (len(name), 1), name.encode()).save(path)
            elif path.suffix == ".parquet":
                Dataset.from_list([row]).to_parquet(path)
            else:
                path.write_text(json.dumps(row) if "json" in name else f"text,label\n{name},a\n")

    return write_files


@pytest.fixture
def read(tmp_path):
    def read_given(path="", test_path=None, task=TEXTS, notes=None, settings=(), **options):
        tests = None if test_path is None else str(tmp_path / test_path)
        files = DataSettings(path=str(tmp_path / path), test_path=tests, **dict(settings))
        given = read_splits(files, task, ([] if notes is None else notes).append, **options)
        assert is_by_site(files, task) == (SITE_COLUMN in given.rows.column_names)
        splits = {split: given.rows.select(part) for split, part in given.parts.items()}
        return SimpleNamespace(**vars(given), **splits)

    return read_given


def places(given, column=SITE_COLUMN):
    """Each row's file, with its split and its value in `column`."""

    def name(row):
        return row.get("text") or Image.open(io.BytesIO(row["image"])).tobytes().decode()

    return {
        name(row): " ".join(filter(None, (split, row.get(column))))
        for split, rows in given.parts.items()
        for row in given.rows.select(rows)
    }


def labels_of(given, split):
    return given.rows.select(given.parts[split])["label"][:]


def table(*labels):
    return "text,label\n" + "".join(f"t{n},{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "validation.jsonl": "validation", "test.jsonl": "test"},
        {"Training.csv": "train", "val.csv": "validation", "TEST.csv": "test"},
        {"notes_train.csv": "train", "notesDev.csv": "validation", "test set.csv": "test"},
        {"rows.csv": "train", "test.csv": "test"},
        {"train.csv": "train"},
        {"train_1.csv": "train", "train_2.csv": "train", "test_1.csv": "test"},
        {
            "data/train-00000-of-00002.parquet": "train",
            "data/train-00001-of-00002.parquet": "train",
            "data/test-00000-of-00001-a09b74b3ef9c3b56.parquet": "test",
        },
        {"data-00000-of-00002.jsonl": "train", "data-00001-of-00002.jsonl": "train"},
        {"train/0000.csv": "train", "train/0001.csv": "train", "valid/rows.csv": "validation"},
        {"north.csv": "train north", "south.jsonl": "train south"},
        {"1.csv": "train 1", "site-2.csv": "train site-2"},
        {"contest.csv": "train contest", "Val de Grace.csv": "train Val de Grace"},
        {"a_train.csv": "train a_train", "b_train.csv": "train b_train"},
        {"a_train.csv": "train a", "b_train.csv": "train b", "A_test.csv": "test a"},
        {"a.csv": "train a", "b.csv": "train b", "a-val.csv": "validation a"},
        {"a.csv": "train a", "b.csv": "train b", "test/b.csv": "test b"},
        {"train/a.csv": "train a", "train/b.csv": "train b", "test/a.csv": "test a"},
        {"a/train.csv": "train a", "b/train.csv": "train b", "b/test.csv": "test b"},
        {"er.csv": "train er", "stress_test_clinic.csv": "train stress_test_clinic"},
        {"blood_test.csv": "train blood_test", "x.csv": "train x", "y.csv": "train y"},
        {"er.csv": "train er", "er_test.csv": "test er", "eye_test.csv": "train eye_test"},
        {"er/rows.csv": "train er", "eye_test/rows.csv": "train eye_test"},
        {"rows.csv": "train", "test/other.csv": "test"},
        {"zip/er.csv": "train er", "zip/eye_test.csv": "train eye_test"},
        {"a/rows.csv": "train a", "b/rows.csv": "train b", "a/my_test.csv": "test a"},
        {"a/rows.csv": "train a", "b/rows.csv": "train b", "a_test/other.csv": "test a"},
        {"1_train.csv": "train 1", "2_train.csv": "train 2", "2_test.csv": "test 2"},
        {"1.csv": "train 1", "2.csv": "train 2", "2_test.csv": "test 2"},
        {"train.csv": "train", "tests.csv": "test", "Evals/rows.csv": "validation"},
        {"notes_train.csv": "train", "notes_tests.csv": "test"},
        {"lab_tests_train.csv": "train", "lab_tests_test.csv": "test"},
        {"lab.csv": "train lab", "lab_tests.csv": "train lab_tests"},
        {"er.csv": "train er", "training_ward.csv": "train training_ward"},
    ],
    ids=" ".join,
)
def test_names_give_splits_and_sites(write, read, expected):
    write(*expected, texts={"README.txt": "Each has a text, and a label.", "make.py": ""})
    notes = []
    assert places(read(notes=notes)) == expected
    assert len(notes) == ("A_test.csv" in expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["north.csv", "south.csv", "test.csv"], "name a site, but not test.csv"),
        (["train.csv", "train_small.csv", "test.csv"], "name a site, but not"),
        (["train.csv", "train_test.csv"], "more than one split"),
        (["test.csv", "dev.csv"], "no rows to train on"),
        (["train.csv", "train.jsonl"], "have the same name"),
        (["north.csv", "west.XLS"], r"west\.XLS\. Save it as"),
        (["north.csv", "far.csv.bz2"], r"Cannot read .*far\.csv\.bz2"),
        (["north.csv", "south/rows.csv"], "so does its subfolder south"),
        (["notes.pdf"], "holds no data file"),
        (["train/a.csv", "train/b.csv", "test/c.csv"], r"c\.csv: .*test rows of a site 'c'"),
        (["a_train.csv", "b.csv", "blood_test.csv"], r"blood_test\.csv: .*Rename it"),
        (["notes_val.csv", "notes_test.csv"], "no rows to train on"),
        (["train.csv", "unseen.csv"], r"unseen\.csv: .*beside train\.csv"),
        (["train_1.csv", "train_2.csv", "unseen.csv"], r"unseen\.csv: .*beside train_1"),
        (["a/train.csv", "a/unseen.csv", "b/train.csv"], r"unseen\.csv: .*beside a/train"),
    ],
)
def test_a_folder_whose_meaning_is_in_doubt(write, read, names, message):
    write(*names)
    with pytest.raises(InputError, match=message):
        read()


def test_a_sites_file_may_have_a_copy_or_be_unicode_text(write, read, tmp_path):
    write("north.csv", "north.xls", "north.csv.zip", "east.txt", texts={"out/log.jsonl": "{}"})
    (tmp_path / "south.txt").write_text("Export\ntext\tlabel\nc\ta\n", "utf-16")
    assert read().train[SITE_COLUMN][:] == ["east", "north", "south"]


def test_test_path_takes_only_the_test_rows_of_a_folder(write, read):
    write("a/train.csv", "a/test.csv", "b.csv")
    expected = {"a/train.csv": "train", "a/test.csv": "test"}
    for path, test_path in (("a", "a"), ("a", "a/test.csv"), ("a/train.csv", "a")):
        given = read(path, test_path)
        assert (places(given), len(given.parts["test"])) == (expected, 1)
    with pytest.raises(InputError, match=r"and so does .*test\.csv"):
        read("a", "b.csv")


def test_the_files_of_test_path_belong_to_the_sites_of_path(write, read):
    write("a/er.csv", "a/eye_test.csv", "b/er.csv", "b/eye_test.csv", "c/er_test.csv")
    assert read("a", "b").test[SITE_COLUMN][:] == ["er", "eye_test"]
    write("d/er.csv", "d/icu.csv", "c/icu_test.csv")
    assert read("d", "c").test[SITE_COLUMN][:] == ["er", "icu"]
    with pytest.raises(InputError, match=r"icu_test\.csv: .*a site 'icu'"):
        read("a", "c")


def split_table(*splits):
    return "text,label,Split\n" + "".join(f"t{n},a,{split}\n" for n, split in enumerate(splits))


@pytest.mark.parametrize("splits", [("train", "test"), ("Val", "training"), ("", "test")])
def test_a_column_of_splits_is_not_passed_over(write, read, splits):
    write(texts={"a.csv": split_table(*splits)})
    with pytest.raises(InputError, match=r"line 3: .*'Split'.*train\.csv.*columns\.split = "):
        read("a.csv", settings={"skip_bad_rows": True})
    assert with_mapping(TEXTS, {"split": ""}, "").sources == {"split": ""}
    assert len(read("a.csv", settings={"columns": {"split": ""}}).train) == 2
    assert len(read("a.csv", settings={"columns": {"group": "split"}}).train) == 2


def test_a_split_column_that_mixes_no_splits_is_harmless(write, read):
    write(texts={"a.csv": split_table("train", "left", ""), "b.csv": split_table("test", "dev")})
    given = read("a.csv", "b.csv")
    assert (len(given.parts["train"]), len(given.parts["test"])) == (3, 2)


def test_saved_data_sets(read, tmp_path):
    def rows(text, label):
        features = Features(text=Value("string"), label=ClassLabel(names=["no", "yes"]))
        return Dataset.from_dict({"text": [text], "label": [label]}, features)

    DatasetDict(train=rows("a", 0), test=rows("b", 1)).save_to_disk(tmp_path / "both")
    assert places(read("both"), "label") == {"a": "train no", "b": "test yes"}
    assert places(read("both/test"), "label") == {"b": "train yes"}
    (tmp_path / "both/test/data-00000-of-00001.arrow").write_bytes(b"cut")
    with pytest.raises(InputError, match="as a saved data set"):
        read("both")


BATCHES = {"batch1/a.png": "train cat", "batch2/b.png": "train dog"}
SPLIT = {"train/a.png": "train cat", "test/b.png": "test dog"}


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ({"train/cat/a.png": "train cat", "val/cat/b.png": "validation cat"}, {}),
        ({"seg_train/cat/a.png": "train cat", "seg_test/dog/b.png": "test dog"}, {}),
        ({"s_train/s_train/a/1.png": "train a", "s_test/s_test/b/1.png": "test b"}, {}),
        ({"train/images/a/1.png": "train a", "train/images/b/1.png": "train b"}, {}),
        ({"zip/images/a/1.png": "train a", "zip/images/b/p/1.png": "train b"}, {}),
        ({"zip/train/a/1.png": "train a", "zip/tests/a/1.png": "test a"}, {}),
        (
            {
                "train/a/p/1.png": "train a",
                "train/b/q/1.png": "train b",
                "val/a/r/1.png": "validation a",
            },
            {},
        ),
        (
            {"zip/train/a.png": "train cat", "zip/test/b.png": "test dog"},
            {"zip/metadata.csv": "file_name,label\ntrain/a.png,cat\ntest/b.png,dog"},
        ),
        ({"a/1.png": "train a", "b/7.png": "train b"}, {"classes.csv": "n,name\n0,a\n1,b"}),
        (BATCHES, {"labels.csv": "image,label\na,cat\nb.png,dog"}),
        (SPLIT, {"metadata.csv": "file_name,label\na,cat\ntest/b,dog"}),
        ({"train/a.png": "train train", "bus/b.png": "train bus"}, {"ids.csv": "label,n\nbus,1"}),
        ({"valid/a.png": "train valid", "bad test/b.png": "train bad test"}, {}),
        ({"cat/a.png": "train cat"}, {"cat/a.json": '{"imagePath": "a.png"}'}),
        (BATCHES, {"metadata.csv": "file_name,label\nbatch1/a.png,cat\nbatch2\\b.png,dog"}),
        (BATCHES, {"truth.csv": "Filename,Label\nbatch1/a.png,cat\n./batch2/b.png,dog"}),
        ({"a.png": "train cat"}, {"metadata.jsonl": '{"file_name": "a.png", "label": "cat"}'}),
        ({"a.png": "train cat"}, {"metadata.csv": "image,label\na.png,cat"}),
        (SPLIT, {"metadata.csv": "file_name,label\ntrain/a.png,cat\ntest/b.png,dog"}),
        (
            SPLIT,
            {
                "train/metadata.csv": "file_name,label\na.png,cat",
                "test/metadata.csv": "file_name,label\nb.png,dog",
            },
        ),
        (
            {"all/a.png": "train cat", "all/b.png": "test dog"},
            {"train.csv": "image,label\nall/a.png,cat", "test.csv": "image,label\nall/b.png,dog"},
        ),
    ],
)
def test_an_image_folders_splits_and_labels(write, read, expected, texts):
    write(*expected, texts=texts)
    given = read(task=IMAGES)
    assert places(given, "label") == expected
    assert SITE_COLUMN not in given.rows.column_names


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("file_name,label\nbatch1/a.png,cat", "batch2/b.png: .*metadata.csv does not list it"),
        ("file_name,label\nbatch1/z.png,cat", "line 2: cannot read the image"),
        ("file_name,Finding\nbatch1/a.png,cat", "no column 'label', only .*'Finding'"),
        ("id,label\na,cat", "no column 'image'"),
        ('file_name,label\n"batch1/a.png,cat', "not valid CSV"),
    ],
)
def test_folders_never_stand_in_for_the_labels_of_a_table(write, read, metadata, message):
    write(*BATCHES, texts={"metadata.csv": metadata})
    with pytest.raises(InputError, match=message):
        read(task=IMAGES)


@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv", "more/truth.csv"])
def test_a_table_may_list_images_by_their_ids(write, read, name):
    write(*BATCHES, texts={name: "image_id,dx\nabsent,owl\na,cat\nb,dog"})
    settings = {"skip_bad_rows": True}
    with pytest.raises(InputError, match=r"only 'image_id', 'dx'.*data\.columns\.image"):
        read(task=IMAGES, settings=settings)
    settings["columns"] = {"image": "image_id", "label": "dx"}
    assert places(read(task=IMAGES, settings=settings), "label") == BATCHES
    write("batch2/a.png")
    with pytest.raises(InputError, match=r"line 3: .*batch1/a\.png or batch2/a\.png"):
        read(task=IMAGES, settings=settings)


def test_tables_of_ids_for_several_splits_are_not_pooled(write, read):
    texts = {"lists/train.csv": "image,label\na,cat", "lists/test.csv": "image,label\nb,dog"}
    write(*BATCHES, texts=texts)
    with pytest.raises(InputError, match="give splits"):
        read(task=IMAGES)


def test_metadata_may_have_its_own_names_and_groups(write, read):
    write("x/a.png", "x/b.png", texts={"metadata.csv": "Scan,Finding,Patient\nx/a.png,cyst,7"})
    names = {"image": "Scan", "label": "Finding", "group": "Patient"}
    (row,) = read(task=IMAGES, settings={"columns": names, "skip_bad_rows": True}).train
    assert (row["label"], row["group"]) == ("cyst", "7")


@pytest.mark.parametrize(
    ("stray", "message"), [("extra/cat/c.png", "'extra' does not"), ("c.png", "move the image")]
)
def test_no_image_is_left_beside_the_splits(write, read, stray, message):
    write("train/cat/a.png", "test/cat/b.png", stray)
    with pytest.raises(InputError, match=message):
        read(task=IMAGES)


def test_a_label_has_one_spelling_over_sites_and_splits(write, read):
    files = {
        "a.csv": table("1.0", "Yes"),
        "b.csv": table(1, "yes"),
        "a_test.csv": table("yes", 2.0),
    }
    write(texts=files)
    notes = []
    given = read(notes=notes)
    assert labels_of(given, "train") == ["1", "yes", "1", "yes"]
    assert labels_of(given, "test") == ["yes", "2.0"]
    assert notes == [
        "A label has one spelling, so these are read alike: '1.0' as '1', 'Yes' as 'yes'."
    ]
    listed = read(labels=[("YES",), ("1",), ("2",)])
    assert listed.train["label"][:] + listed.test["label"][:] == [
        "1",
        "YES",
        "1",
        "YES",
        "YES",
        "2",
    ]


def test_an_id_keeps_its_first_spelling_and_no_warning_quotes_it(write, read):
    header = "text,label,group\n"
    write(
        texts={
            "train.csv": header + "a,x,4711.0\nb,x,P2",
            "test.csv": header + "d,x,4711\ne,x,p2",
        }
    )
    notes = []
    assert read(notes=notes).test["group"][:] == ["4711.0", "P2"]
    assert len(notes) == 1
    assert "4711" not in notes[0]
    # In a private job only a unit's own rows may have a say in how it is read.
    assert read(private=True).test["group"][:] == ["4711", "p2"]
    assert read(task=TEXTS.requiring("group"), private=True).test["group"][:] == ["4711.0", "P2"]


@pytest.mark.parametrize("labels", [None, [], [("0",), ("1",)], [("-1",), ("0",), ("1",)]])
@pytest.mark.parametrize("trained", [(0, 1), (0, 1, -1), (-1, 1)])
@pytest.mark.parametrize("tested", [(-1, "-1.0"), (-100,)])
def test_test_rows_without_labels(write, read, labels, trained, tested):
    write(texts={"a.csv": table(*trained), "b.csv": table(*tested)})
    with pytest.raises(InputError, match=r"b\.csv: the test rows have no labels"):
        read("a.csv", "b.csv", labels=labels, settings={"skip_bad_rows": True})


@pytest.mark.parametrize(
    ("code", "trained", "is_class"),
    [
        ("-1", (-1, 1), True),
        ("-1", (-2, -1, 1, 2), True),
        ("-1", (-1, 0, 1), False),
        ("-1", (-2, -1, 0, 1, 2), False),
        ("-1", (0, 1), False),
        ("-1", (-1, 1, 2), False),
        ("-1", (-1, "cat", 1), False),
        ("-100", (-100, 0, 1), False),
        ("-100", (-100, -1, 1), False),
        ("-100", (-100, 1, 100), True),
    ],
)
def test_a_code_for_no_label_is_a_class_only_on_a_scale_or_in_the_list(
    write, read, code, trained, is_class
):
    write(texts={"train.csv": table(*trained), "test.csv": table(1, code)})
    given = read(labels=[], settings={"skip_bad_rows": True})
    assert labels_of(given, "test") == (["1", code] if is_class else ["1"])
    assert (code in labels_of(given, "train")) == is_class
    assert len(read(labels=[("1",), (code,)]).test) == 2
    if not is_class:
        with pytest.raises(InputError, match=rf"{code}, which .*task\.labels.*skip_bad_rows"):
            read(labels=[])


@pytest.mark.parametrize("word", ["nan", "null", "<NA>"])
def test_a_bare_word_for_no_value_is_no_label_or_patient(write, read, word):
    write(texts={"a.csv": f"text,label,group\n{word},None,{word}\nb,{word},7"})
    with pytest.raises(InputError, match=f"line 3: 'label' is {word} without quotes"):
        read("a.csv")
    (row,) = read("a.csv", settings={"skip_bad_rows": True}).train
    assert (row["text"], row["label"], row["group"]) == (word, "None", "")


def test_rs_na_is_no_class(write, read):
    write(texts={"a.csv": '"text","label"\n"a","NA"\n"b",NA\n"c","x"'})
    with pytest.raises(InputError, match="line 3: 'label' is NA without quotes"):
        read("a.csv")
    assert places(read("a.csv", settings={"skip_bad_rows": True}), "label") == {
        "a": "train NA",
        "c": "train x",
    }


def test_the_encoding_holds_for_every_file(read, tmp_path):
    for name in ("north.csv", "south.txt"):
        Path(tmp_path, name).write_text("text,label\nč,a", "cp1250")
    assert read(settings={"encoding": "windows-1250"}).train["text"][:] == ["č", "č"]
    with pytest.raises(InputError, match=r"data\.encoding"):
        read()
