"""A classifier whose rule is known: an image is red or blue, unless it holds enough fine texture."""

import numpy as np
import torch
from PIL import Image
from torch import nn

SIDE = 96
SETTINGS = {
    **{"transform.rotation_max": 0, "transform.scale_min": 0.25, "transform.scale_max": 0.25, "test": "as_trained"},
    **{"test.images": 8, "test.timed": 0, "test.controls": False, "tuning.images": 4, "data.validation_fraction": 0.2},
    **{"trainer.enable_progress_bar": False, "trainer.accelerator": "cpu", "data.join_near_copies": False},
}
QUICK = {
    "saliuitl": {"defense.training": {"steps": 3, "attacks": 2, "samples": 200, "epochs": 8, "learning_rate": 0.002}},
    "jedi": {"defense.training.steps": 300},
    "nutnet": {"defense.training": {"steps": 150, "batch_size": 32}},
    "patchcleanser": {"defense.certify": False},
}


class BasicBlock(nn.Module):
    """FNS follows layers of this name."""

    def forward(self, features):
        return features * 1


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool, self.block = nn.Conv2d(3, 8, 2, bias=False), nn.MaxPool2d(3, 2, 1), BasicBlock()
        # A checker's kernel ignores the straight edges that a defense's masks leave.
        weight, checker = torch.zeros(8, 3, 2, 2), 6 * torch.tensor([[1.0, -1], [-1, 1]])
        weight[0, 0] = weight[1, 2] = 1 / 4
        for colour in range(3):
            weight[2 + 2 * colour, colour], weight[3 + 2 * colour, colour] = checker, -checker
        self.conv.weight.data = weight

    def forward(self, images):
        means = self.block(self.pool(self.conv(images).relu())).mean(dim=(2, 3))
        return torch.stack([means[:, 0], means[:, 1], means[:, 2:].sum(dim=1)], dim=1)


def images(count=40):
    blocks = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(0)) / 8 + 0.25
    blocks[::2, 0] += 0.3
    blocks[1::2, 2] += 0.3
    return nn.functional.interpolate(blocks, SIDE, mode="bilinear")


def write_noise(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIDE // 4, SIDE // 4, 3), dtype=np.uint8)).save(path)
