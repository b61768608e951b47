"""Float32's predictions for less than their price: quicker arithmetic first, and float32 where classes come close."""

import torch
from torch import Tensor

from patchsweep.runtime.devices import float32_arithmetic, has_bfloat16
from patchsweep.tasks.base import Predictions
from patchsweep.victims.base import Victim
from patchsweep.victims.frozen_conv import FrozenConv

# This many images are first run both ways, to measure the error. After them, one in so many is.
CALIBRATION, AUDIT_EVERY = 16, 64
# A prediction stands if its margin exceeds this many times the largest error yet. Twice would be the least.
SAFETY = 4
# Screening stops once more than this share of the images needs float32 all the same.
MOST_REPEATED = 1 / 3
# Winograd's weights are laid out for one batch size, and a larger one would leave the cache.
WINOGRAD_BATCH = 8


class Screen:
    """Predicts as float32 would. `error` is the largest yet of any one output, relative to its image's largest."""

    def __init__(self, victim: Victim) -> None:
        self.victim, self.error, self.seen, self.close = victim, 0.0, 0, 0
        self.has_winograd = any(isinstance(layer, FrozenConv) and layer.suits_winograd for layer in victim.modules())
        self.is_useful = victim.task.margins(torch.zeros(1, 2)) is not None

    def predict(self, images: Tensor) -> Predictions:
        if not self.is_useful or (quick := self._quick_outputs(images)) is None:
            return self.victim.predict(images)
        margins = self.victim.task.margins(quick)
        assert margins is not None
        scale, numbers = quick.abs().amax(dim=1), torch.arange(len(images), device=images.device) + self.seen
        is_audited, is_exact = (numbers < CALIBRATION) | (numbers % AUDIT_EVERY == 0), torch.zeros_like(numbers).bool()
        while True:
            # The comparison is so written that NaN counts as close. A larger error makes more images close.
            is_close = ~(margins > SAFETY * self.error * scale) | ~scale.isfinite()
            if not (again := (is_audited | is_close) & ~is_exact).any():
                break
            exact = self.victim.outputs(images[again]).float()
            errors = (exact - quick[again]).abs().amax(dim=1) / scale[again]
            self.error = max(self.error, float(errors.nan_to_num(0, 0).max()))
            quick[again], is_exact = exact, is_exact | again
        self.seen, self.close = self.seen + len(images), self.close + int(is_close.sum())
        self.is_useful = self.seen < AUDIT_EVERY or self.close <= MOST_REPEATED * self.seen
        return self.victim.decode(quick)

    def _quick_outputs(self, images: Tensor) -> Tensor | None:
        device = images.device.type
        # float16 rounds eight times more finely than bfloat16, and what overflows in it is run again.
        dtype = torch.float16 if device == "cuda" else torch.bfloat16
        is_halved = device == "cuda" or (has_bfloat16(device) and not self.has_winograd)
        if not is_halved and not (self.has_winograd and len(images) % WINOGRAD_BATCH == 0):
            return None
        try:
            with torch.no_grad(), float32_arithmetic(tuned=images.is_cpu), torch.autocast(device, dtype, is_halved):
                return torch.cat(
                    [self.victim(part) for part in images.split(len(images) if is_halved else WINOGRAD_BATCH)]
                ).float()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A layer may have no kernel for the lower precision, and NumPy has no bfloat16.
            self.is_useful = False
            return None
