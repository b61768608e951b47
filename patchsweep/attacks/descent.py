"""One white-box stage of a search: sign steps with momentum and a decaying size, at a chosen place."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.attention import Attention
from patchsweep.attacks.image_patches import in_8_bits
from patchsweep.attacks.objective import Loss
from patchsweep.attacks.search import Backoff, Rows, Search
from patchsweep.attacks.stand_in import StandIn, is_defended
from patchsweep.runtime.devices import seeded
from patchsweep.runtime.settings import TrainerSettings
from patchsweep.tasks.base import SearchLoss

MOMENTUM, FIRST_STEP, LAST_STEP = 0.75, 0.3, 1 / 255
# The gradient on noisy copies (Smilkov et al., 2017) finds far better places than that on the image itself.
SALIENCY_SAMPLES, SALIENCY_NOISE = 4, 0.2
# A place that has been tried rules out this many pixels around it.
TRIED_MARGIN = 4
# Staying under an alarm takes more steps, and finer ones.
QUIET_LENGTH, QUIET_STEP = 2, 0.15
# The weights of the loss once the victim is fooled, and of the alarm at most, beside that of the loss before.
FOOLED_WEIGHT, LOUDEST_ALARM = 0.2, 2


@dataclass(frozen=True)
class Descent:
    """`place` is the untried one with the largest gradient, a random one, or that of the best candidate so far."""

    steps: int
    loss: SearchLoss
    place: Literal["salient", "random", "best"]
    attention: bool = False  # Whether to draw a transformer's attention to the patch too.
    resumes: bool = False  # Whether to go on from the best candidate, with finer steps.


@dataclass
class Descender:
    """Runs the stages of one search against one stand-in."""

    search: Search
    stand_in: StandIn
    trainer: TrainerSettings
    own_loss: Loss | None
    chooses_places: bool

    def __post_init__(self) -> None:
        self.clean_outputs: dict[int, Any] = {}
        self.saliency: dict[int, Tensor] = {}
        self.weak_places: dict[int, Tensor] = {}
        self.tried = torch.zeros_like(self.search.masks[:, 0], device="cpu")
        self.has_attention = False

    def run(self, stage: Descent, rows: Rows) -> None:
        search, alarm = self.search, self.stand_in.alarm
        self._survey([row for row in rows if row not in self.saliency])
        if stage.attention and not self.has_attention:
            return
        steps = stage.steps * (QUIET_LENGTH if alarm else 1)
        first_step = (QUIET_STEP if alarm else FIRST_STEP) / (2 if stage.resumes else 1)
        masks = self._masks(stage, rows)
        current = search.best[rows] if stage.resumes else torch.where(masks, self._start(rows), search.images[rows])
        momentum, backoff = torch.zeros_like(current), Backoff(steps, search.model.is_costly)
        for step in range(steps):
            attacked, direction, margins, promising = self._evaluate(stage, rows, current, masks)
            for n, row in enumerate(rows):
                is_last = step == steps - 1 and is_defended(search.model)
                judged = is_last or (promising[n] and backoff.is_due(row, step))
                search.offer(row, attacked[n], masks[n], margins[n], judged=judged)
            momentum = MOMENTUM * momentum + (1 - MOMENTUM) * direction
            size = max(LAST_STEP, first_step * (1 + math.cos(math.pi * step / steps)) / 2)
            current = torch.where(masks, in_8_bits(current - size * momentum.sign()), current)
            if len(left := [n for n, row in enumerate(rows) if not search.is_defeated(row)]) < len(rows):
                rows, current, masks, momentum = [rows[n] for n in left], current[left], masks[left], momentum[left]
            if not rows:
                return

    def is_safe(self, row: int) -> bool:
        """Say whether the defense has proved that no patch defeats this image."""
        return row in self.weak_places and not self.weak_places[row].any()

    def _survey(self, rows: Rows) -> None:
        """Learn from the clean images where a patch would count most."""
        if not rows:
            return
        search, images = self.search, self.search.images[rows]
        with search.counting(rows), self.trainer.autocast(), torch.no_grad(), Attention(len(rows)) as attention:
            outputs = search.victim(images)
        self.has_attention, slopes = bool(attention.layers), torch.zeros_like(images)
        for _ in range(SALIENCY_SAMPLES * self.chooses_places):
            noise = [torch.from_numpy(search.streams[row].normal(0, SALIENCY_NOISE, images.shape[1:])) for row in rows]
            tracked = (images + torch.stack(noise).to(images)).requires_grad_()
            with search.counting(rows), self.trainer.autocast():
                margins = search.loss("margin", search.victim(tracked), rows)
            slopes += torch.autograd.grad(margins.sum(), tracked)[0].abs()
        for n, row in enumerate(rows):
            heat = slopes[n].sum(dim=0).nan_to_num(0, 0).cpu()
            self.saliency[row] = heat / heat.max().clamp(min=1e-30)
            self.clean_outputs[row] = outputs[n] if isinstance(outputs, Tensor) else None
            if self.stand_in.weak_places:
                with search.counting([row]):
                    self.weak_places[row] = self.stand_in.weak_places(search.images[row]).cpu()

    def _masks(self, stage: Descent, rows: Rows) -> Tensor:
        search = self.search
        masks = search.masks[rows]
        for n, row in enumerate(rows if stage.place != "best" else []):
            heat = self.saliency[row] * ~self.tried[row]
            if stage.place == "random":
                heat = torch.from_numpy(search.streams[row].random(heat.shape))
            if row in self.weak_places:  # No saliency may pull the patch a pixel out of such a place.
                heat = heat / heat.numel() + self.weak_places[row]
            if (mask := search.region.at_peak(heat)) is None:
                mask = search.region.moved(masks[n, 0].cpu(), search.clean[row], 1, search.streams[row])
            if mask is not None:
                masks[n, 0] = mask.to(masks.device)
                self.tried[row] |= (
                    functional.max_pool2d(mask[None].float(), 2 * TRIED_MARGIN + 1, 1, TRIED_MARGIN)[0] > 0
                )
        return masks

    def _start(self, rows: Rows) -> Tensor:
        """A patch starts as noise, or, if there is an alarm, as the faintly disturbed image, which sets off none."""
        images, spread = self.search.images[rows], 0.05 if self.stand_in.alarm else 1
        noise = [torch.from_numpy(self.search.streams[row].uniform(-spread, spread, images.shape[1:])) for row in rows]
        return in_8_bits(images + torch.stack(noise).to(images))

    def _evaluate(
        self, stage: Descent, rows: Rows, current: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor, list[float], list[bool]]:
        """Return the attacked images, the direction in which the losses rise, the margins, and which to judge."""
        search, draws = self.search, self.stand_in.draws
        tracked, repeated = current.clone().requires_grad_(), rows * draws
        attacked = tracked
        if self.stand_in.colours:
            colours = self.stand_in.colours(tracked)
            attacked = torch.where(masks, in_8_bits(colours.detach()) + (colours - colours.detach()), tracked)
        watching = Attention(len(repeated)) if stage.attention else nullcontext()
        with search.counting(rows), seeded(int(search.streams[rows[0]].integers(2**32)), current.device):
            with self.trainer.autocast(), watching as attention:
                outputs = self.stand_in.differentiable(attacked.repeat(draws, 1, 1, 1))
            alarms = self.stand_in.alarm and self.stand_in.alarm(attacked, search.images[rows])
        if self.own_loss:
            losses = self.own_loss(outputs, search.truth(repeated))
        else:
            known = [self.clean_outputs[row] for row in repeated]
            losses = search.loss(stage.loss, outputs, repeated, None if known[0] is None else torch.stack(known))
        direction = _unit_gradient(losses, tracked, masks, retain=stage.attention)
        if attention:
            direction += _unit_gradient(attention.loss(masks.repeat(draws, 1, 1, 1)), tracked, masks)
        margins = search.loss("margin", outputs, repeated).detach().view(draws, -1).mean(dim=0).tolist()
        fooled = torch.tensor(search.seems_defeated(outputs, repeated)).view(draws, -1).all(dim=0)
        if alarms is None:
            return attacked.detach(), direction, margins, fooled.tolist()
        weights = torch.where(fooled, FOOLED_WEIGHT, 1).to(direction.device), alarms.detach().clamp(max=LOUDEST_ALARM)
        parts = (direction, _unit_gradient(alarms, tracked, masks))
        direction = torch.stack([w.view(-1, 1, 1, 1) * part for w, part in zip(weights, parts, strict=True)]).sum(dim=0)
        return attacked.detach(), direction, margins, fooled.tolist()


def _unit_gradient(losses: Tensor, images: Tensor, masks: Tensor, *, retain: bool = False) -> Tensor:
    gradient = torch.autograd.grad(losses.sum(), images, retain_graph=retain, materialize_grads=True)[0] * masks
    if not gradient.isfinite().all():
        raise FloatingPointError("The gradient on an image is not finite, so no attack was stored.")
    return gradient / torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)
