"""One white-box stage of a search: sign steps with momentum and a decaying size, at a chosen place."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from patchsweep.attacks.attention import Attention
from patchsweep.attacks.image_patches import in_8_bits
from patchsweep.attacks.objective import Loss
from patchsweep.attacks.places import Place, Places, in_colours
from patchsweep.attacks.search import Backoff, Rows
from patchsweep.attacks.stand_in import is_defended
from patchsweep.tasks.base import SearchLoss

MOMENTUM, FIRST_STEP, LAST_STEP = 0.75, 0.3, 1 / 255
# The share of the first step's size in a stage that goes on from a patch.
RESUMED_STEP = 2 / 3
# Lowering a penalty too takes more steps, and finer ones.
PENALISED_LENGTH, PENALISED_STEP = 2, 0.15
# The weights of the loss once the victim is fooled, and of the penalty at most, beside that of the loss before.
FOOLED_WEIGHT, MOST_PENALTY = 0.2, 2
# When the best patch is chosen, a penalty of 1 counts as much as this margin.
PENALTY_AS_MARGIN = 5


@dataclass(frozen=True)
class Descent:
    steps: int
    loss: SearchLoss
    place: Place
    attention: bool = False  # Whether to draw a transformer's attention to the patch too.
    resumes: bool = False  # Whether to go on from the best candidate, with finer steps.
    probes: int = 0  # That candidate is first tried at this many other places, and moves to the best of them.


class WhiteBoxAttack:
    """Runs the stages of one search against one stand-in."""

    def __init__(self, places: Places, own_loss: Loss | None) -> None:
        self.places, self.own_loss = places, own_loss
        self.search, self.survey, self.stand_in = places.search, places.survey, places.stand_in

    def run(self, stage: Descent, rows: Rows) -> None:
        search, penalty = self.search, self.stand_in.penalty
        self.places.cover(rows)
        if stage.attention and not self.survey.has_attention:
            return
        if stage.probes and not self.places.can_probe and not search.victim.task.places_on_objects:
            stage = replace(stage, place="salient", resumes=False, probes=0)
        steps = stage.steps * (PENALISED_LENGTH if penalty else 1)
        first_step = (PENALISED_STEP if penalty else FIRST_STEP) * (RESUMED_STEP if stage.resumes else 1)
        masks = self.places.masks(stage.place, rows)
        current = (
            self.places.best[rows] if stage.resumes else torch.where(masks, self._start(rows), search.images[rows])
        )
        if stage.probes:
            current, masks = self.places.after_probing(stage.probes, rows)
        momentum, backoff = torch.zeros_like(current), Backoff(steps, search.model.is_costly)
        for step in range(steps):
            attacked, direction, margins, promising = self._evaluate(stage, rows, current, masks)
            for n, row in enumerate(rows):
                is_last = step == steps - 1 and (is_defended(search.model) or search.victim.task.places_on_objects)
                judged = is_last or (promising[n] and backoff.is_due(row, step))
                search.offer(row, attacked[n], masks[n], margins[n], judged=judged)
                self.places.keep_if_best(row, current[n], masks[n], margins[n])
            momentum = MOMENTUM * momentum + (1 - MOMENTUM) * direction
            size = max(LAST_STEP, first_step * (1 + math.cos(math.pi * step / steps)) / 2)
            current = torch.where(masks, in_8_bits(current - size * momentum.sign()), current)
            if len(left := [n for n, row in enumerate(rows) if not search.is_defeated(row)]) < len(rows):
                rows, current, masks, momentum = [rows[n] for n in left], current[left], masks[left], momentum[left]
            if not rows:
                return

    def _start(self, rows: Rows) -> Tensor:
        """A patch starts as noise, or under a penalty as the faintly disturbed image, which has next to none."""
        images, spread = self.search.images[rows], 0.05 if self.stand_in.penalty else 1
        noise = [torch.from_numpy(self.search.streams[row].uniform(-spread, spread, images.shape[1:])) for row in rows]
        return in_8_bits(images + torch.stack(noise).to(images))

    def _evaluate(
        self, stage: Descent, rows: Rows, current: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor, list[float], list[bool]]:
        """Return the attacked images, the direction in which the losses rise, the margins, and which to judge.

        Under a penalty, a margin also counts the penalty, and gets no credit for going below zero.
        """
        search, draws = self.search, self.stand_in.draws
        tracked, repeated = current.clone().requires_grad_(), rows * draws
        attacked = in_colours(self.stand_in, tracked, masks)
        watching = Attention(len(repeated)) if stage.attention else nullcontext()
        with search.counting(rows), search.seeded(rows[0]):
            with self.survey.trainer.autocast(), watching as attention:
                outputs = self.stand_in.differentiable(attacked.repeat(draws, 1, 1, 1))
            penalties = self.stand_in.penalty and self.stand_in.penalty(attacked, search.images[rows])
        if self.own_loss:
            losses = self.own_loss(outputs, search.truth(repeated))
        else:
            known = [self.survey.outputs[row] for row in repeated]
            losses = search.loss(stage.loss, outputs, repeated, None if known[0] is None else torch.stack(known))
        direction = _unit_gradient(losses, tracked, masks, retain=stage.attention or penalties is not None)
        if attention:
            direction += _unit_gradient(attention.loss(masks.repeat(draws, 1, 1, 1)), tracked, masks, retain=True)
        margins = search.loss("margin", outputs, repeated).detach().view(draws, -1).mean(dim=0)
        fooled = torch.tensor(search.seems_defeated(outputs, repeated)).view(draws, -1).all(dim=0)
        if penalties is None:
            return attacked.detach(), direction, margins.tolist(), fooled.tolist()
        margins = margins.relu() + PENALTY_AS_MARGIN * penalties.detach()
        weights = (
            torch.where(fooled, FOOLED_WEIGHT, 1).to(direction.device),
            penalties.detach().clamp(max=MOST_PENALTY),
        )
        parts = (direction, _unit_gradient(penalties, tracked, masks))
        direction = torch.stack([w.view(-1, 1, 1, 1) * part for w, part in zip(weights, parts, strict=True)]).sum(dim=0)
        return attacked.detach(), direction, margins.tolist(), fooled.tolist()


def _unit_gradient(losses: Tensor, images: Tensor, masks: Tensor, *, retain: bool = False) -> Tensor:
    gradient = torch.autograd.grad(losses.sum(), images, retain_graph=retain, materialize_grads=True)[0] * masks
    if not gradient.isfinite().all():
        raise FloatingPointError("The gradient on an image is not finite, so no attack was stored.")
    return gradient / torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)
