"""K targeted patches, optimised side by side under Expectation over Transformation (Athalye et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pandas as pd
import torch
from pydantic import Field, PositiveFloat
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.geometry.patch import outline
from patchsweep.geometry.placement import DRAWS_PER_PLACEMENT, Placements, place
from patchsweep.geometry.ranges import Shape, Support
from patchsweep.geometry.render import render
from patchsweep.hashing import random_stream
from patchsweep.schema import Schema
from patchsweep.victims.classifier import Classifier

ADAM_RATE, PAPER_RATE = 0.1, 5.0


class Optimiser(Schema):
    """The keys of an attack that say how its patches are optimised."""

    steps: Annotated[int, Field(gt=0, le=1_000_000)]
    batch_size: Annotated[int, Field(gt=0, le=1024)]
    optimizer: Literal["adam", "sgd"]
    learning_rate: PositiveFloat | None
    momentum: Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Goal:
    """What one patch of a bank is for. `size` is its resolution in pixels."""

    target: int
    support: Support
    shape: Shape
    size: int


class PatchBank(LightningModule):
    """The goals share their images, shape and size. Each has its own placements, loss and gradient."""

    targets: Tensor
    opacity: Tensor

    def __init__(self, victim: Classifier, goals: Sequence[Goal], settings: Optimiser, seed: int) -> None:
        super().__init__()
        self.victim, self.goals, self.settings = victim, goals, settings
        size = goals[0].size
        self.colour = nn.Parameter(torch.full((len(goals), 3, size, size), 0.5))
        self.register_buffer("opacity", outline(goals[0].shape, size).repeat(len(goals), 1, 1, 1))
        self.register_buffer("targets", torch.tensor([goal.target for goal in goals]))
        self.streams = [random_stream(seed, "training placements", goal.target) for goal in goals]
        self.curves: dict[str, Tensor] = {}

    def forward(self) -> Tensor:
        """The (K, 4, S, S) RGBA patches."""
        return torch.cat([self.colour, self.opacity], dim=1)

    def training_step(self, images: Tensor, step: int) -> Tensor:
        count, batch = len(self.goals), len(images)
        with torch.autocast(self.device.type, enabled=False):
            patches = self()[:, None].expand(-1, batch, -1, -1, -1).flatten(0, 1)
            copies = images.expand(count, *images.shape).flatten(0, 1)
            patched = render(copies, patches, self._draw_placements(images))
        logits, targets = self.victim(patched).float(), self.targets.repeat_interleave(batch)
        losses = functional.cross_entropy(logits, targets, reduction="none").view(count, batch).mean(dim=1)
        if not losses.isfinite().all():
            raise FloatingPointError(f"The loss is not finite at step {step}, so no patch was stored.")
        self.record(step, loss=losses, success=(logits.argmax(dim=1) == targets).view(count, batch).float().mean(dim=1))
        # A sum, so that a patch's gradient does not depend on how many others share the bank.
        return losses.sum()

    def _draw_placements(self, images: Tensor) -> Placements:
        placements = []
        for goal, stream in zip(self.goals, self.streams, strict=True):
            draws = torch.from_numpy(stream.random((len(images), DRAWS_PER_PLACEMENT)))
            placements.append(place(draws, goal.support, goal.shape, images.shape[-2:]))
        return Placements.join(placements)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Gradient norms differ widely between batches, and a few large ones would drown the rest in Adam's averages.
        if self.settings.optimizer == "adam":
            gradients = [parameter.grad for parameter in self.parameters(recurse=False) if parameter.grad is not None]
            norms = torch.cat(gradients, dim=1).flatten(1).norm(dim=1).clamp(min=1e-12)
            for gradient in gradients:
                gradient /= norms.view(-1, 1, 1, 1)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            self.colour.clamp_(0, 1)

    def on_train_end(self) -> None:
        if not self().isfinite().all():
            raise FloatingPointError("The last step left values that are not finite, so no patch was stored.")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.settings
        learned = list(self.parameters(recurse=False))
        if settings.optimizer == "sgd":
            return torch.optim.SGD(learned, settings.learning_rate or PAPER_RATE)
        rate = settings.learning_rate or ADAM_RATE
        optimizer = torch.optim.Adam(learned, rate, betas=(settings.momentum, 0.99))
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps, rate / 50)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}

    def record(self, step: int, **values: Tensor) -> None:
        """Keep one value per patch for the training curves."""
        for name, value in values.items():
            if name not in self.curves:
                self.curves[name] = value.new_zeros(self.settings.steps, len(self.goals))
            self.curves[name][step] = value.detach()

    def history(self, member: int) -> pd.DataFrame:
        curves = {name: curve[:, member].cpu().numpy() for name, curve in self.curves.items()}
        return pd.DataFrame({"step": range(1, self.settings.steps + 1), **curves})
