"""Outlining images, on a MONAI network. A row has an `image`, and its `mask` as an image too.

pip install monai
fedloom simulate examples/segmentation.toml --set data.path=cells.parquet
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.losses.dice import DiceLoss
from monai.networks.nets.segresnet import SegResNet
from PIL import Image
from pydantic import Field

from fedloom_api.extensions import Columns, Model, Ratio, Row, Section, Task, open_mask


def overlap(found: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """The mean over the classes in the row's mask. A mask of background alone does not count."""
    pairs = [(found == n, wanted == n) for n in np.unique(wanted[wanted > 0])]
    each = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
    return (float(np.mean(each)), 1) if each else (0, 0)


class Segmentation(Task):
    class Settings(Section):
        side: int = Field(default=64, ge=16, le=512, multiple_of=8)  # that images are resized to
        # What a mask has for the background, and for each class. Any value counts as its nearest.
        values: list[int] = Field(default=[0, 255], min_length=2, max_length=256)

    columns = Columns.of(["image"], ["mask"], images=["image", "mask"])
    scores = (Ratio(name="dice", title="Dice", better="higher", percent=True, of=overlap),)
    batch_size = 32

    def build_model(self) -> torch.nn.Module:
        # It has group normalisation and no transposed convolution, so DP-SGD can train it.
        return SegResNet(
            spatial_dims=2,
            in_channels=3,
            out_channels=len(self.settings.values),
            blocks_down=(1, 1, 1, 1),
            norm=("group", {"num_groups": 4}),
            act=("relu", {"inplace": False}),
        )

    def prepare(self, row: Row) -> torch.Tensor:
        image = self.image(row["image"]).resize(self._size, Image.Resampling.BILINEAR)
        return torch.tensor(np.asarray(image)).permute(2, 0, 1)

    def target(self, row: Row) -> torch.Tensor:
        whole = Image.fromarray(open_mask(row["mask"]))
        mask = np.asarray(whole.resize(self._size, Image.Resampling.NEAREST))
        classes = abs(mask[..., None] - self.settings.values).argmin(axis=2)
        if np.ptp(mask) and not np.ptp(classes):
            raise ValueError(f"a mask has the values {np.unique(mask)[:9]}. Set task.values.")
        return torch.tensor(classes, dtype=torch.uint8)

    def dummy_row(self, number: int) -> Row:
        Image.new("L", (8, 8), self.settings.values[number % 2]).save(file := io.BytesIO(), "PNG")
        return {**super().dummy_row(number), "mask": file.getvalue()}

    def extent(self, prepared: torch.Tensor) -> tuple[int, bool]:
        return max(self.settings.side**2 // 256, 1), False

    def outputs(self, model: Model, inputs: list[Any]) -> torch.Tensor:
        found: torch.Tensor = model(torch.stack(inputs).to(self.placement.device) / 64 - 2)
        return found

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        wrong = torch.nn.functional.cross_entropy(outputs, targets.long(), reduction="none")
        apart = DiceLoss(to_onehot_y=True, softmax=True, reduction="none")(
            outputs, targets[:, None]
        )
        found: torch.Tensor = wrong.flatten(1).mean(dim=1) + apart.flatten(1).mean(dim=1)
        return found

    def predictions(self, examples: Sequence[Any]) -> list[tuple[Any, Any]]:
        found = self.fixed_outputs(examples).argmax(dim=1).numpy()
        return [(mask, one.target.numpy()) for mask, one in zip(found, examples, strict=True)]

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        """Each mask's values line by line, at its image's own size."""
        values, lines = torch.tensor(self.settings.values), []
        for row, logits in zip(rows, self.outputs_for(rows), strict=True):
            shape = self.image(row["image"]).size[::-1]
            [wide] = torch.nn.functional.interpolate(logits[None], shape, mode="bilinear")
            lines.append({"prediction": values[wide.argmax(dim=0)].tolist()})
        return lines

    @property
    def _size(self) -> tuple[int, int]:
        return self.settings.side, self.settings.side
