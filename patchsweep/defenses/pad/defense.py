"""`defense=pad`: from the coarse region to whole segments."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import (
    Candidates,
    Defense,
    DefenseState,
)
from patchsweep.defenses.masking import MaskingModel
from patchsweep.defenses.pad.heat import cleaned, heat_map, hottest
from patchsweep.defenses.pad.segmenter import load_sam, segments
from patchsweep.defenses.stand_ins import constant_grey, smoothness_penalty
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim, weights_digest

MOST_ALREADY_REMOVED = 0.1
# The grey levels in an aware patch.
AWARE_LEVELS = 4


class Pad(Defense):
    hyperparameter = "percentile"

    percentile: Candidates[Annotated[float, Field(ge=0, le=100)]]
    overlap: Annotated[float, Field(ge=0, lt=1)]
    information_weight: Annotated[float, Field(ge=0, le=1)]
    segmenter: str | None
    prompts: Literal["region", "all"]

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        if self.segmenter:
            load_sam(self.segmenter)

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        # Testing stays in float32 unless the user asks.
        is_mixed = runtime.trainer.precision is not None and runtime.trainer.arithmetic == "bf16-mixed"
        return DefenseState(facts={"bfloat16": is_mixed})

    def wrap(self, victim: Victim, state: DefenseState) -> PadModel:
        return PadModel(self, victim, state)


def removed(candidates: Tensor, region: Tensor, overlap: float) -> Tensor:
    """Return the union of the (n, H, W) segments that lie mostly in the region, and hardly in an earlier one."""
    mask = torch.zeros_like(region)
    for segment in candidates:
        if region[segment].double().mean() > overlap and mask[segment].double().mean() < MOST_ALREADY_REMOVED:
            mask |= segment
    return mask


class PadModel(MaskingModel):
    @property
    def is_costly(self) -> bool:
        return self.defense.segmenter is not None

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        """Half of the heat comes from grey levels, so a patch with few of them is cooler than a photograph's detail."""
        return [constant_grey(self.victim, AWARE_LEVELS), StandIn("smooth", self.victim, smoothness_penalty, 0.3)]

    @cached_property
    def fit_fingerprint(self) -> str:
        segmenter = self.defense.segmenter
        return digest(super().fit_fingerprint, segmenter and weights_digest(load_sam(segmenter)))

    def masks(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        heat = heat_map(image, self.defense.information_weight)
        regions = [cleaned(hottest(heat, percentile)) for percentile in values]
        if not self.defense.segmenter:
            return regions
        prompted = regions if self.defense.prompts == "region" else [torch.ones_like(region) for region in regions]
        device = self.victim.device
        with float32_arithmetic(), torch.autocast(device.type, torch.bfloat16, enabled=self.state.facts["bfloat16"]):
            found = segments(load_sam(self.defense.segmenter).to(device), image, prompted)
        return [removed(*pair, self.defense.overlap) for pair in zip(found, regions, strict=True)]

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        return image * ~mask
