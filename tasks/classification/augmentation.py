"""Random changes to images that are trained on, from torch's generator and so from the seed."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

_SHIFT, _ZOOM, _LIGHT = 0.08, 0.1, 0.15  # the most, as shares


def augmented(pixels: Tensor, changes: Collection[str]) -> Tensor:
    """Of shape (image, channel, height, width). Each image is changed in its own way."""
    if not changes:  # a draw would change the dropout that follows
        return pixels
    # Drawn on the CPU, so that every device sees the same images.
    draws = (2 * torch.rand(7, len(pixels), 1, 1, 1) - 1).to(pixels)
    mirror, upend, swap, zoom, across, down, light = draws
    if "flip" in changes or "turn" in changes:
        pixels = pixels.where(mirror > 0, pixels.flip(-1))
    if "turn" in changes:
        pixels = pixels.where(upend > 0, pixels.flip(-2))
        pixels = (
            pixels.where(swap > 0, pixels.mT) if pixels.shape[-1] == pixels.shape[-2] else pixels
        )
    if "shift" in changes:
        scale = (1 + _ZOOM * zoom[:, 0]) * torch.eye(2).to(pixels)
        moves = torch.cat([scale, 2 * _SHIFT * torch.cat([across, down], dim=2)[:, 0]], dim=2)
        grid = affine_grid(moves, list(pixels.shape), align_corners=False)
        pixels = grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if "light" in changes:
        darkest = pixels.amin(dim=(2, 3), keepdim=True)
        pixels = darkest + (pixels - darkest) * (1 + _LIGHT * light)
    return pixels
