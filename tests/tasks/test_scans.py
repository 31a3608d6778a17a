"""DICOM, 16-bit images, augmentation and the segmentation example."""

import io

import numpy as np
import pyarrow as pa
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import fedloom_api
from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from tasks.classification.augmentation import augmented
from tasks.data.images import check_image, open_image, window_for
from tasks.registry import build_task
from tests.support import labelled
from tests.support.in_process import run_job


def dicom(pixels, kind="MONOCHROME2", bits=12, **tags):
    scan, file = pydicom.Dataset(), io.BytesIO()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(pixels, kind, bits)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()


def png(values):
    file = io.BytesIO()
    Image.fromarray(np.array(values, dtype=np.uint16)).save(file, "PNG")
    return file.getvalue()


def greys(data, window=None):
    check_image(data)
    return np.asarray(open_image(data, window))[0, :, 0].tolist()


CT = {"RescaleSlope": 2, "RescaleIntercept": -1024}
SOFT_TISSUE = CT | {"WindowCenter": 40.5, "WindowWidth": 401}
STORED = np.array([[0, 432, 482, 632, 4095]], dtype=np.uint16)  # -1024, -160, -60, 240, 7166 HU


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (dicom(STORED, **SOFT_TISSUE), [0, 0, 64, 255, 255]),
        (dicom(STORED, "MONOCHROME1", **SOFT_TISSUE), [255, 255, 191, 0, 0]),
        (dicom(STORED, **CT, WindowCenter=[40.5, 9], WindowWidth=[401, 9]), [0, 0, 64, 255, 255]),
        (dicom(STORED, **CT), [0, 27, 30, 39, 255]),
        (dicom(STORED[:, :4], **CT), [0, 27, 30, 39]),  # whatever else the image shows
        (dicom(np.array([[-2048, 0, 2047]], dtype=np.int16)), [0, 128, 255]),
        (dicom(np.array([[[9, 0, 0], [200, 1, 2]]], dtype=np.uint8), "RGB", 8), [9, 200]),
    ],
    ids=range(7),
)
def test_a_dicom_image_is_shown_as_its_header_says(data, expected):
    assert greys(data) == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [(dicom(np.stack([STORED] * 2)), "several frames"), (dicom(STORED)[:-4], "cannot be decoded")],
    ids=range(2),
)
def test_a_dicom_file_that_cannot_be_used_says_why(data, cause):
    with pytest.raises(ValueError, match=cause):
        check_image(data)


def test_a_value_of_16_bits_has_one_shade_in_every_image():
    dim, bright = png([[0, 1000]]), png([[1000, 4000]])
    window = window_for([dim, labelled.png("cat", 0), bright])
    assert (window, greys(dim, window), greys(bright, window)) == ([0, 4095], [0, 62], [62, 249])
    assert window_for([labelled.png("cat", 0)]) is None


def test_a_job_tells_scans_apart_by_brightness_and_its_predictor_keeps_the_scale(recipes, tmp_path):
    def scan(level, seed):
        return png(np.random.default_rng(seed).integers(1, 4, (8, 8)) * level)

    rows = [{"image": scan(n, seed), "label": str(n)} for seed in range(40) for n in (301, 1201)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    settings = (f"data.path={tmp_path / 'rows.parquet'}", "train={steps=8, learning_rate=3e-3}")
    job = run_job(recipes("image-classification", *settings), tmp_path / "out")
    assert load_recipe(job.path / "recipe.toml").task.window == [0, 4095]
    assert job.summary["pooled"]["after"]["accuracy"] == 1
    (tmp_path / "dim.png").write_bytes(scan(301, 99))
    assert fedloom_api.load_predictor(job.path).ask(str(tmp_path / "dim.png")) == "301"


def test_flipping_and_turning_give_all_of_an_images_views_and_no_other():
    image = torch.arange(4.0).view(1, 1, 2, 2).expand(200, -1, -1, -1)
    torch.manual_seed(0)
    views = {
        c: set(map(tuple, augmented(image, [c]).flatten(1).tolist())) for c in ("flip", "turn")
    }
    assert views["flip"] == {(0, 1, 2, 3), (1, 0, 3, 2)}
    assert len(views["turn"]) == 8
    assert all(view[0] + view[3] == 3 for view in views["turn"])  # opposite corners stay so


def test_shifting_and_light_keep_a_spot_on_its_side():
    image = torch.zeros(50, 1, 32, 32)
    image[:, :, 14:18, 6:10] = 1
    torch.manual_seed(0)
    changed = augmented(image, ["shift", "light"])
    columns = changed.sum(dim=(1, 2)) @ torch.arange(32.0) / changed.sum(dim=(1, 2, 3))
    assert 3.5 < columns.min() < columns.max() - 2 < 9.5
    assert 0.84 < changed.amax(dim=(1, 2, 3)).min() < changed.max() - 0.1 < 1.06


@pytest.mark.parametrize("pretrained", [False, True])
def test_only_the_images_of_a_step_are_augmented(recipes, pretrained):
    more = [f"task.model={recipes.vision_model}", "train.augment=true", "task.labels=cat,dog,owl"]
    task = build_task(recipes("image-classification", *more[not pretrained :]))
    examples, weights = task.encode(labelled.images(1)), task.initial_weights(0)
    for training in (True, False):
        task.load(weights, training)
        assert torch.equal(task.losses(examples), task.losses(examples)) != training


@given(st.integers(0, 999), st.integers(2, 4))
def test_dice_equals_monais(recipes, seed, classes):
    from monai.metrics import DiceMetric

    [dice] = recipes("segmentation").load_own_code().task.traits.scores
    chance = np.random.default_rng(seed)
    found, wanted = chance.integers(classes, size=(2, 5, 2, 2))
    wanted[0], wanted[1, 0, 0] = 0, 1
    theirs = DiceMetric(include_background=False, num_classes=classes)
    theirs(*(torch.eye(classes)[masks].movedim(-1, 1) for masks in (found, wanted)))
    ours = dice.figure(dice.sums(list(map(dice.of, found, wanted))))
    assert ours == pytest.approx(theirs.aggregate().item())


def test_the_segmentation_example_learns_to_outline(recipes, tmp_path):
    recipe = recipes("segmentation", "train={steps=10, learning_rate=0.01}")
    assert run_job(recipe, tmp_path / "out").summary["pooled"]["after"]["dice"] > 0.9
    (tmp_path / "dog.png").write_bytes(labelled.png("dog", 1234))
    mask = np.array(fedloom_api.load_predictor(tmp_path / "out").ask(str(tmp_path / "dog.png")))
    assert np.flatnonzero(mask.mean(axis=1) > 128).tolist() == [2]


def test_a_mask_that_would_be_all_background_is_refused(recipes):
    task = build_task(recipes("segmentation"))
    with pytest.raises(InputError, match=r"values \[0 1\]. Set task.values"):
        task.encode([{"image": labelled.png("cat", 0), "mask": png([[0, 1]])}])


def test_a_dicom_file_without_a_window_takes_the_jobs():
    data = dicom(STORED[:, :4], **CT)
    assert window_for([data, dicom(STORED, **SOFT_TISSUE)]) == [-1024, 255]
    assert greys(data, [-160, 240]) == [0, 0, 64, 255]
    assert greys(data, [0, 65535]) == greys(data)  # which says nothing of Hounsfield units
