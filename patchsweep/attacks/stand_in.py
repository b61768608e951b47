"""What an attack optimises against: a model, and the differentiable stand-ins for its defense."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from patchsweep.errors import InputError
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

# Raise this with any change to a shipped stand-in, so that the old aware attacks are not reused.
STAND_IN_VERSION = 2


@dataclass(frozen=True)
class StandIn:
    """One differentiable picture of a defended model. An attack tries each, and the real defense judges the results.

    Its functions may draw from PyTorch's global generator, which the attack seeds anew for each step.
    """

    name: str
    differentiable: Callable[[Tensor], Any]  # From images to the victim's raw outputs.
    # The attack lowers this too. It maps attacked and clean images to (N,) values: 0 is safe, and about 1 is detected.
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None
    penalty_weight: float = 1  # Its weight beside the loss of a universal patch.
    # Maps learned (N, 3, H, W) values in [0, 1] to colours that pass the defense.
    colours: Callable[[Tensor], Tensor] | None = None
    draws: int = 1  # An attack on one image averages its gradient over this many passes.
    # Yields for one image the (H, W) masks of the places where a patch can win, and none if there is provably none.
    weak_places: Callable[[Tensor], Iterator[Tensor]] | None = None


class Model(Protocol):
    """A victim, with or without a defense."""

    victim: Victim

    @property
    def fingerprint(self) -> str: ...

    @property
    def is_costly(self) -> bool:
        """Whether one prediction takes the time of dozens of the victim's, so that attacks ask for few."""

    def predict(self, images: Tensor) -> Predictions:
        """Return the real defense's predictions."""

    def differentiable(self, images: Tensor) -> Any:
        """Return the victim's raw outputs, with a gradient for the images."""

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]: ...

    def predictors(self) -> list[Callable[[Tensor], Predictions]]:
        """Return the predictors that an attack on one image has to defeat, none of which shares a test's luck."""

    def without_defense(self) -> Model:
        """Return the victim on its own, which is this very model if it has no defense."""

    def bare(self, victim: Victim) -> Model:
        """Return another victim on its own."""


def stand_ins_of(model: Model, threat: ThreatModel) -> list[StandIn]:
    if not (found := model.stand_ins(threat)) or len({one.name for one in found}) < len(found):
        raise InputError("A defense's `stand_ins` must return at least one StandIn, and each with a name of its own.")
    return found


def is_defended(model: Model) -> bool:
    return model.without_defense() is not model
