"""What every defense offers the evaluator."""

from abc import abstractmethod

from torch import Tensor

from patchsweep.schema import Schema
from patchsweep.victims.classifier import Classifier


class Defense(Schema):
    """The `defense` group."""

    name: str

    @abstractmethod
    def predict(self, victim: Classifier, images: Tensor) -> Tensor:
        """The (N,) classes that the defended victim gives (N, 3, H, W) images."""
