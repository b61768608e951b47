"""`defense=pad`: from the coarse region to whole segments."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.defenses.base import Defense, Dial
from patchsweep.defenses.dialled import MaskingGuard
from patchsweep.defenses.pad.heat import cleaned, heat_map, hottest
from patchsweep.defenses.pad.segmenter import load_sam, segments
from patchsweep.devices import float32_arithmetic

MOST_ALREADY_REMOVED = 0.1


class Pad(Defense):
    dial = "percentile"

    percentile: Dial[Annotated[float, Field(ge=0, le=100)]]
    overlap: Annotated[float, Field(ge=0, lt=1)]
    information_weight: Annotated[float, Field(ge=0, le=1)]
    segmenter: str | None
    prompts: Literal["region", "all"]

    def check(self, bench: Workbench) -> None:
        if self.segmenter:
            load_sam(self.segmenter)

    def guard(self, bench: Workbench) -> "PadGuard":
        return PadGuard(self, bench)


def removed(candidates: Tensor, region: Tensor, overlap: float) -> Tensor:
    """The union of the (n, H, W) segments that lie mostly in the region, and hardly in one that came before."""
    mask = torch.zeros_like(region)
    for segment in candidates:
        if region[segment].double().mean() > overlap and mask[segment].double().mean() < MOST_ALREADY_REMOVED:
            mask |= segment
    return mask


class PadGuard(MaskingGuard):
    def __init__(self, settings: Pad, bench: Workbench) -> None:
        # Testing stays in float32 unless the user asks.
        self.is_mixed = bench.trainer.precision is not None and bench.trainer.arithmetic == "bf16-mixed"
        super().__init__(settings, bench.victim, depends_on=(self.is_mixed,))
        self.settings, self.trainer = settings, bench.trainer

    def masks(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        heat = heat_map(image, self.settings.information_weight)
        regions = [cleaned(hottest(heat, percentile)) for percentile in values]
        if not self.settings.segmenter:
            return regions
        prompted = regions if self.settings.prompts == "region" else [torch.ones_like(region) for region in regions]
        with float32_arithmetic(), torch.autocast(self.trainer.device, torch.bfloat16, enabled=self.is_mixed):
            found = segments(load_sam(self.settings.segmenter).to(self.trainer.device), image, prompted)
        return [removed(*pair, self.settings.overlap) for pair in zip(found, regions, strict=True)]

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        return image * ~mask
