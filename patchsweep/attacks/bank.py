"""K patches, optimised side by side under Expectation over Transformation (Athalye et al., 2018)."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

import pandas as pd
import torch
from pydantic import Field, PositiveFloat, model_validator
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.attacks.objective import Loss, Objective
from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.example import Example, load_batch
from patchsweep.data.steps import Batch
from patchsweep.errors import InputError
from patchsweep.runtime.devices import STEPS_BETWEEN_SYNCS, seeded
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Schema
from patchsweep.tasks.classification import miss_loss
from patchsweep.transforms.patch import outline
from patchsweep.transforms.placement import DRAWS_PER_PLACEMENT, Placements, place
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.render import render
from patchsweep.transforms.salient import relocate
from patchsweep.victims.base import UNMASK, Victim
from patchsweep.victims.clean import references
from patchsweep.victims.saliency import stored_saliency

ADAM_RATE, PAPER_RATE = 0.1, 5.0
LATER_RATE = 0.7
WINNING_LOSS = 0.1
# The order and the placements of a whole fit are drawn in advance.
MOST_TRAINING_IMAGES = 20_000_000
Steps = Annotated[int, Field(gt=0, le=1_000_000)]
BatchSize = Annotated[int, Field(gt=0, le=1024)]


class Optimiser(Schema):
    """The keys of an attack that say how its patches are optimised."""

    steps: Steps
    batch_size: BatchSize
    optimizer: Literal["adam", "sgd"]
    learning_rate: PositiveFloat | None
    momentum: Annotated[float, Field(ge=0, lt=1)]
    temperature: PositiveFloat

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.longest * self.batch_size > MOST_TRAINING_IMAGES:
            raise InputError(
                f"attack.steps × attack.batch_size is over the limit of {MOST_TRAINING_IMAGES:,}. Lower it."
            )
        return self

    @property
    def longest(self) -> int:
        """The most steps that a fit may take."""
        return self.steps

    def for_round(self, number: int, steps: int) -> Self:
        """Return the settings of one round of a fit. A later one starts at a lower rate, to keep what was learned."""
        rate = self.rate * LATER_RATE if number else self.learning_rate
        return self.model_copy(update={"steps": steps, "learning_rate": rate})

    @property
    def rate(self) -> float:
        return self.learning_rate or (PAPER_RATE if self.optimizer == "sgd" else ADAM_RATE)

    def recipe(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def check_divides(self, devices: int) -> None:
        if self.batch_size % devices:
            raise InputError(
                f"trainer.devices={devices} share each step's images, and {self.batch_size} do not divide among them. "
                f"Set attack.batch_size to a multiple of {devices}."
            )


@dataclass(frozen=True)
class PatchSpec:
    """What one patch of a bank is for. `size` is its resolution in pixels."""

    target: int | None
    support: Support
    shape: Shape
    size: int


class PatchBank(LightningModule):
    """The patches share their images, shape, size and location. Each has its own placements, loss and gradient."""

    clean_images: Tensor  # What lies under each of a step's patches.
    truth: Tensor  # For each patched image, the class to reach, or else to leave.
    targets: Tensor
    outline: Tensor
    stayed_finite: Tensor
    had_gradient: Tensor
    normalises_gradient = True

    def __init__(
        self,
        specs: Sequence[PatchSpec],
        settings: Optimiser,
        victim: Victim,
        stand_in: StandIn | None,
        objective: Objective,
        seed: int,
    ) -> None:
        """There is a `stand_in` for a defended model alone."""
        super().__init__()
        self.victim, self.stand_in, self.specs, self.seed = victim, stand_in, specs, seed
        self.settings, self.objective = settings, objective
        self.companions = nn.ModuleList(objective.companions)
        self.is_targeted = specs[0].target is not None
        size = specs[0].size
        self.colour = nn.Parameter(torch.full((len(specs), 3, size, size), 0.5))
        self.register_buffer("outline", outline(specs[0].shape, size).repeat(len(specs), 1, 1, 1))
        self.register_buffer("targets", torch.tensor([spec.target or 0 for spec in specs]))
        self.register_buffer("stayed_finite", torch.tensor(True))
        self.register_buffer("had_gradient", torch.zeros(len(specs), dtype=torch.bool))
        # (4, K, steps, B), on the host, which needs them to size the window that it renders.
        self.drawn = torch.stack([self._draw_placements(spec, seed) for spec in specs], dim=1)
        self.run_victim: Callable[[Tensor], Any] = stand_in.differentiable if stand_in else victim.__call__
        self.is_shared, self.positions = False, range(settings.batch_size)  # Those of this rank's images in a step.
        self.curves: dict[str, Tensor] = {}
        self.strict_loading = False

    def forward(self) -> Tensor:
        """Return the (K, 4, S, S) RGBA patches."""
        colours: Tensor = self.colour
        for restrict in filter(None, [self.stand_in.colours if self.stand_in else None, self.objective.colours]):
            colours = restrict(colours).clamp(0, 1)
        return torch.cat([colours, self.opacity()], dim=1)

    @staticmethod
    def batch(victim: Victim, spec: PatchSpec, runtime: Runtime, examples: Sequence[Example]) -> Batch:
        """Load training images, with what is needed to place a patch on them and to judge it."""
        saliency = None if spec.support.location == "random" else stored_saliency(victim, runtime.store, examples)
        needs_clean = spec.target is None or victim.task.places_on_objects
        clean = references(victim, examples, runtime) if needs_clean else None
        return Batch(load_batch(examples, victim.preprocessing), saliency, clean)

    def resume(self, parameters: Sequence[dict[str, Tensor]]) -> None:
        """Start each patch from what an earlier fit learned."""
        for name, parameter in self.named_parameters(recurse=False):
            parameter.data = torch.stack([own[name] for own in parameters])

    def keep_share(self, rank: int, ranks: int) -> None:
        """Under DDP a rank sees every `ranks`-th image of a step, so the ranks' mean gradient is one device's."""
        self.drawn, self.is_shared = self.drawn[..., rank::ranks], ranks > 1
        self.positions = self.positions[rank::ranks]

    def opacity(self) -> Tensor:
        return self.outline

    def losses(self, logits: Tensor) -> Tensor:
        """Return the (K,) losses. A softer softmax is less taken up with the one class that leads on each image."""
        is_softened = self.settings.optimizer == "adam" and not self.objective.loss
        return self.mean_loss(logits / self.settings.temperature if is_softened else logits, self.objective.loss)

    def mean_loss(self, logits: Tensor, loss: Loss | None = None) -> Tensor:
        """Return each patch's mean of `loss`, or else of the cross-entropy, from (K, B, classes) logits."""
        loss = loss or (partial(functional.cross_entropy, reduction="none") if self.is_targeted else miss_loss)
        return loss(logits.flatten(0, 1), self.truth).view(len(logits), -1).mean(1)

    def training_step(self, batch: Batch) -> Tensor:
        with seeded(self.seed % 2**32 + self.global_step, self.device) if self.stand_in else nullcontext():
            patched, losses = self.patched_and_losses(batch)
            if self.stand_in and self.stand_in.penalty:
                with torch.autocast(self.device.type, enabled=False):
                    penalties = self.stand_in.penalty(patched, self.clean_images)
                self.record(penalty=(penalties := penalties.view(len(self.specs), -1).mean(dim=1)))
                losses = losses + self.stand_in.penalty_weight * penalties
        patched.register_hook(self._note_gradient)
        if penalty := self.objective.penalty:
            with torch.autocast(self.device.type, enabled=False):
                scores = penalty.score(patched).view(len(self.specs), -1).mean(dim=1)
            self.record(detector_score=scores)
            losses = (1 - penalty.weight) * losses + penalty.weight * scores
        self.stayed_finite &= losses.isfinite().all()
        if (self.global_step + 1) % STEPS_BETWEEN_SYNCS == 0:
            self._check_finite()
        # A sum, so that a patch's gradient does not depend on how many others share the bank.
        return losses.sum()

    def outputs(self, patched: Tensor) -> Any:
        """Run the victim whose turn it is. Each step's gradient is normalised, so that all of them count alike."""
        if not (turn := self.global_step % (1 + len(self.companions))):
            return self.run_victim(patched)
        return self.objective.companions[turn - 1].at_any_size(patched)

    def _note_gradient(self, gradient: Tensor) -> None:
        self.had_gradient |= gradient.unflatten(0, (len(self.specs), -1)).abs().sum(dim=(1, 2, 3, 4)) > 0

    def _check_finite(self) -> None:
        if not (self.stayed_finite and self().isfinite().all()):
            raise FloatingPointError(f"The fit is not finite by step {self.global_step}, so no patch was stored.")

    def patched_and_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        images, count = batch.images, len(self.specs)
        with torch.autocast(self.device.type, enabled=False):
            patches = self()[:, None].expand(-1, len(images), -1, -1, -1).flatten(0, 1)
            self.clean_images = images.expand(count, *images.shape).flatten(0, 1)
            patched = render(self.clean_images, patches, self.placements(batch.saliency))
        logits = self.outputs(patched).float().view(count, len(images), -1)
        if batch.clean is None:
            self.truth = self.targets.repeat_interleave(len(images))
        else:
            self.truth = torch.stack(list(batch.clean)).to(self.device, non_blocking=True).repeat(count)
        successes = ((logits.argmax(dim=2) == self.truth.view(count, -1)) == self.is_targeted).float().mean(dim=1)
        self.record(loss=self.mean_loss(logits.detach()), success=successes)
        return patched, self.losses(logits)

    def _draw_placements(self, spec: PatchSpec, seed: int) -> Tensor:
        """Draw the placements of the whole fit, which depend on the seed and the patch's spec alone."""
        count = self.settings.steps * self.settings.batch_size
        draws = random_stream(seed, "training placements", spec.target).random((count, DRAWS_PER_PLACEMENT))
        drawn = place(torch.from_numpy(draws), spec.support, spec.shape, self.victim.image_size)
        return torch.stack(drawn).unflatten(1, (self.settings.steps, -1))

    def placements(self, saliency: Tensor | None = None) -> Placements:
        drawn, spec = Placements(*self.drawn[:, :, self.global_step].flatten(1)), self.specs[0]
        maps = None if saliency is None else saliency.repeat(len(self.specs), 1, 1)
        return relocate(drawn, spec.support.location, spec.shape, maps)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Gradient norms differ widely between batches, and a few large ones would drown the rest in Adam's averages.
        if self.settings.optimizer == "adam" and self.normalises_gradient:
            gradients = [parameter.grad for parameter in self.parameters(recurse=False) if parameter.grad is not None]
            norms = torch.cat(gradients, dim=1).flatten(1).norm(dim=1).clamp(min=1e-12)
            for gradient in gradients:
                gradient /= norms.view(-1, 1, 1, 1)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            self.constrain()

    def constrain(self) -> None:
        for parameter in self.parameters(recurse=False):
            parameter.clamp_(0, 1)

    def on_train_start(self) -> None:
        self.curves = {name: curve.to(self.device) for name, curve in self.curves.items()}

    def on_train_end(self) -> None:
        self._check_finite()
        # A patch that has already won needs no gradient, and a defense may have other stand-ins.
        if not self.stand_in and (~self.had_gradient & (self.curves["loss"][-1] > WINNING_LOSS)).any():
            raise FloatingPointError(f"The victim's gradient was zero at every step, so no patch was stored. {UNMASK}")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.settings
        learned = list(self.parameters(recurse=False))
        if settings.optimizer == "sgd":
            return torch.optim.SGD(learned, settings.rate)
        optimizer = torch.optim.Adam(learned, settings.rate, betas=(settings.momentum, 0.99), fused=True)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps, settings.rate / 50)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        checkpoint["state_dict"] = {name: value.detach() for name, value in self.named_parameters(recurse=False)}
        checkpoint["curves"] = self.curves

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curves = checkpoint["curves"]

    def record(self, **values: Tensor) -> None:
        """Keep one value per patch for the training curves."""
        for name, value in values.items():
            if name not in self.curves:
                self.curves[name] = value.new_zeros(self.settings.steps, len(self.specs))
            value = self.trainer.strategy.reduce(value.detach().clone()) if self.is_shared else value.detach()
            self.curves[name][self.global_step] = value

    def history(self, member: int) -> pd.DataFrame:
        curves = {name: curve[:, member].cpu().numpy() for name, curve in self.curves.items()}
        return pd.DataFrame({"step": range(1, self.settings.steps + 1), **curves})
