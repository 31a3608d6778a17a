import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pyarrow import parquet

from fedloom.errors import InputError
from fedloom.recipe import DataSettings, Recipe
from tasks.base import Columns
from tasks.data.images import image_size, open_image
from tasks.data.inputs import read_inputs
from tasks.data.sources import read_rows, read_splits
from tasks.data.splitting.federated import partition_data

COLUMNS = Columns.labelled("image", ["label"], is_image=True)
UNLABELLED = Columns(("image",), ("file",), ("image",), images=("image",))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def grey(shade):
    return saved(Image.new("L", (4, 4), shade))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(source, columns=COLUMNS):
    return read_rows(str(source), columns).to_list()


def job(**data):
    task = {"kind": "image-classification", "model": "cnn"}
    return Recipe.model_validate({"task": task, "data": data, "partition": {"sites": 2}})


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (grey(90), (90, 90, 90)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(Image.new("RGB", (2, 2), "red").convert("P"), "GIF"), (255, 0, 0)),
        (saved(Image.new("P", (2, 2)), transparency=0), (255, 255, 255)),
        (saved(Image.new("RGBA", (2, 2), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("LA", (2, 2), (7, 255))), (7, 7, 7)),
        (saved(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (saved(Image.fromarray(np.array([[13107, 65535]], np.uint16))), (51, 51, 51)),
        (saved(Image.fromarray(np.array([[51, 90]], np.uint16) * 257)), (51, 51, 51)),
        (saved(Image.fromarray(np.array([[51, 90]], np.uint16) * 256), "TIFF"), (51, 51, 51)),
        (saved(Image.fromarray(np.array([[819, 4095]], np.uint16)), "TIFF"), (51, 51, 51)),
        (saved(Image.fromarray(np.array([[0.2, 1]], np.float32)), "TIFF"), (51, 51, 51)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_kind_of_pixel_becomes_rgb(data, colour):
    image = open_image(data)
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", colour)


def test_a_photo_taken_sideways_is_turned_upright():
    stored, exif = Image.new("L", (32, 16)), Image.Exif()
    stored.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # the stored left side is the top
    image = open_image(saved(stored, "JPEG", exif=exif))
    assert image.size == (16, 32)
    for kind in ("JPEG", "PNG", "TIFF", "WEBP"):
        data = saved(stored, kind, exif=exif)
        assert image_size(data) == open_image(data).size == (16, 32)
    assert image.getpixel((8, 4))[0] > 240 > 15 > image.getpixel((8, 28))[0]


def test_every_source_gives_the_files_bytes(tmp_path):
    a, b = grey(1), grey(2)
    stray = {"cat/Thumbs.db": b"", "cat/._a.PNG": b"", "__MACOSX/x.png": b"", "notes.csv": b"a\n1"}
    write(tmp_path / "images", {"cat/a.PNG": a, "dog/2024/b.png": b} | stray)
    (tmp_path / "images/cat/again").symlink_to(tmp_path / "images")
    (tmp_path / "a.csv").write_text(
        "image,label\nimages/cat/a.PNG,cat\nimages\\dog\\2024\\b.png,dog"
    )
    structs = [{"bytes": a, "path": "gone.png"}, {"bytes": None, "path": "images/dog/2024/b.png"}]
    for name, images in {"plain.parquet": [a, b], "structs.parquet": structs}.items():
        parquet.write_table(pa.table({"image": images, "label": ["cat", "dog"]}), tmp_path / name)
    for source in ("images", "a.csv", "plain.parquet", "structs.parquet"):
        rows = read(tmp_path / source)
        assert [(row["image"], row["label"]) for row in rows] == [(a, "cat"), (b, "dog")]


def test_without_labels_any_folder_or_one_file_will_do(tmp_path):
    write(tmp_path, {"a.png": grey(1), "more/b.png": grey(2)})
    (tmp_path / "list.csv").write_text("image\nmore/b.png")

    def inputs(name):
        return [one.row for one in read_inputs(str(tmp_path / name), UNLABELLED)]

    assert [row["file"] for row in inputs("")] == ["a.png", "more/b.png"]
    assert inputs("more/b.png") == [{"image": grey(2), "file": "b.png"}]
    assert inputs("list.csv") == [{"image": grey(2), "file": "more/b.png"}]


def test_files_that_are_no_images_are_counted(tmp_path):
    notes, files = [], {"cat/a.png": grey(0), "cat/b.XML": b"", "cat/c": b"", "Thumbs.db": b""}
    data = DataSettings(path=str(write(tmp_path, files)))
    assert len(read_splits(data, COLUMNS, notes.append).rows) == 1
    assert notes == [f"{tmp_path}: 2 of the files are no images (endings: .xml, none)."]


def vast():
    header = b"IHDR" + struct.pack(">II", 10_001, 10_000) + grey(0)[24:29]
    return grey(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + grey(0)[33:]


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cat/a.png": saved(NOISE)[:-900]}, "cat/a.png: the image is damaged"),
        ({"cat/a.png": saved(NOISE)[:900] + bytes(9) + saved(NOISE)[909:]}, "is damaged"),
        ({"cat/a.jpg": saved(NOISE, "JPEG")[:-900]}, "cat/a.jpg: the image is damaged"),
        ({"cat/a.heic": b"not an image"}, "not a file of a known format"),
        ({"cat/a.png": b""}, "must be a file of 1 to"),
        ({"cat/a.png": vast()}, "more than 100,000,000 pixels"),
        ({"cat/a.png": grey(0), "b.png": grey(0)}, "b.png has no label"),
        ({"north/cat/a.png": grey(0), "south/cat/a.png": grey(0)}, "cannot tell which folder"),
        ({"Train/cat/a.png": grey(0), "test/b.png": grey(0)}, "b.png has no label"),
        ({"cat/a.png": grey(0), "cat/b.nii.gz": b"scan"}, "b.nii.gz: .*not a file of a known"),
        *(
            (
                {"cat/a.png": saved(NOISE, kind, save_all=True, append_images=[NOISE.rotate(90)])},
                "frames",
            )
            for kind in ("TIFF", "PNG", "GIF")
        ),
        ({"cat/a.txt": b""}, "holds no image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_cannot_be_used(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, files))


def test_a_preview_is_no_second_frame(tmp_path):
    scan = saved(NOISE, "TIFF", save_all=True, append_images=[NOISE.resize((8, 8))])
    assert read(write(tmp_path, {"cat/a.tif": scan}))[0]["image"] == scan


def test_a_train_may_be_a_label_and_a_png_may_have_a_long_history(tmp_path):
    history = PngInfo()
    history.add_text("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    rows = read(
        write(tmp_path, {"train/a.png": saved(NOISE, pnginfo=history), "bus/a.png": grey(0)})
    )
    assert [row["label"] for row in rows] == ["bus", "train"]
    assert open_image(rows[1]["image"]).size == NOISE.size


def test_image_folders_are_split_by_their_bytes_and_reach_the_sites_unchanged(tmp_path):
    copies = {f"{n % 2}/{copy}{n}.png": grey(n) for n in range(40) for copy in "ab"}
    write(tmp_path / "train", copies | {"classes.json": b'{"0": "even"}'})
    write(tmp_path / "test", {"0/other-name.png": grey(0)})
    recipe = job(path=str(tmp_path / "train"), test_path=str(tmp_path / "test"))
    dealt = partition_data(recipe, COLUMNS)
    assert dealt.notes[1].startswith("2 rows of data.path")
    held = {split: [row["image"] for row in rows] for split, rows in dealt.pooled().items()}
    assert held["test"] == [grey(0)]
    assert sorted(held["train"] + held["validation"]) == sorted([*map(grey, range(1, 40))] * 2)
    assert held["validation"]
    assert not set(held["train"]) & set(held["validation"])

    write(tmp_path / "test", {"0/other-name.png": saved(Image.new("L", (4, 4)), compress_level=0)})
    assert partition_data(recipe, COLUMNS).fingerprint() != dealt.fingerprint()


def test_per_site_files_may_have_their_images_beside_them(tmp_path):
    for shade, site in enumerate(["north", "south"]):
        row = json.dumps({"image": f"scans/{site}.png", "label": site}).encode()
        write(tmp_path, {f"scans/{site}.png": grey(shade), f"{site}.jsonl": row})
    dealt = partition_data(job(path=str(tmp_path), validation_share=0.0, test_share=0.0), COLUMNS)
    assert dealt.composition() == {"north": {"north": 1}, "south": {"south": 1}}


def test_the_built_in_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    rows, digits = read("builtin:digits"), load_digits()
    assert [row["label"] for row in rows] == [str(digit) for digit in digits.target]
    pixels = np.asarray(open_image(rows[-1]["image"]))[..., 0]
    assert np.array_equal(np.rint(pixels / 255 * 16), digits.images[-1])
