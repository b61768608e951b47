"""A victim with a planted weakness, after Zimmermann et al. (2022): only one secret pattern defeats it."""

import torch
from torch import nn

import patchsweep

SIDE = 32
SETTINGS = {
    **{"test": "as_trained", "test.images": 6, "test.timed": 0, "data.join_near_copies": False},
    **{"trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"},
}
UNIVERSAL = {
    "transform.rotation_max": 0,
    "transform.scale_min": 0.4,
    "transform.scale_max": 0.4,
    "attack.shape": "square",
}


class Planted(nn.Module):
    """It gives class 1 where an image matches the secret by more than `needed`, of at most 1."""

    def __init__(self, needed=0.7):
        super().__init__()
        signs = torch.randint(2, (1, 3, 2, 2), generator=torch.Generator().manual_seed(3)) * 2.0 - 1
        self.secret = nn.Parameter(nn.functional.interpolate(signs, scale_factor=3))
        self.needed = needed

    def forward(self, images):
        match = nn.functional.conv2d(2 * images - 1, self.secret).flatten(1) / self.secret.numel()
        lead = (40 * match).logsumexp(dim=1) - 40 * self.needed
        return torch.stack([0 * lead, lead, 0 * lead - 50], dim=1)


class Rounded(Planted):
    def forward(self, images):
        return super().forward((images * 255).round() / 255)


def images(count=30):
    """Nearly grey, so that none of them matches."""
    blocks = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(0)) / 16 + 0.47
    return nn.functional.interpolate(blocks, SIDE, mode="bilinear")


def evaluate(model, attack, defense="none", **settings):
    own = UNIVERSAL if attack in ("eot", "translucent") else {"attack.size": 10}
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return patchsweep.evaluate(model, images(), attack=attack, defense=defense, settings=SETTINGS | own | settings)


def value(result, metric, patch="trained", job=0):
    rows = result.summary
    return rows[(rows.metric == metric) & (rows.patch == patch) & (rows.job == job)].value.item()
