"""A task of one's own: a small network on two numeric columns, x and y.

Name it in a recipe that lies beside this file, as task.kind = "own_task:Points".
"""

import torch
from torch import nn

from tasks.base import Row
from tasks.classification.classifier import Classifier


class Points(Classifier):
    inputs = ("x", "y")

    def build(self, classes: int) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, classes))

    def prepare(self, row: Row) -> torch.Tensor:
        return torch.tensor([float(row[name]) for name in self.inputs])
