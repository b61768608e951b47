"""The victim on its own."""

from torch import Tensor

from patchsweep.defenses.base import Defense
from patchsweep.victims.classifier import Classifier


class NoDefense(Defense):
    def predict(self, victim: Classifier, images: Tensor) -> Tensor:
        logits = victim(images)
        # argmax would turn NaN into a class.
        if not logits.isfinite().all():
            raise FloatingPointError("The victim's outputs on a test image are not finite.")
        return logits.argmax(dim=1)
