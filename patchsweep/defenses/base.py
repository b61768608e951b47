"""What every defense offers the evaluator, the scanner and Python users."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field
from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.errors import InputError
from patchsweep.schema import Many, Schema
from patchsweep.victims.base import Answers

NOT_RUN = -1
T = TypeVar("T")
# The setting that trades recovery against lost predictions: one value, or the candidates, the usual one first.
Dial = Annotated[Many[T], Field(min_length=1, max_length=64)]
PatchSize = Annotated[int, Field(ge=1)] | None


@dataclass(frozen=True)
class Verdict:
    """One value per image, on the CPU. The optional fields are those of a defense that detects attacks."""

    prediction: Answers  # The victim's own class, or boxes.
    recovered: Answers  # The defended ones.
    score: Tensor | None = None
    flagged: Tensor | None = None
    if_flagged: Answers | None = None  # What recovery gives, or a scalar NOT_RUN.
    passes: Tensor | None = None  # Of the victim, that recovery took.
    mask: Tensor | None = None  # (N, H, W): the pixels that recovery replaced.
    by_dial: Sequence[Answers] | None = None  # The defended answers at each of the dial's candidates.


class Guard(ABC):
    """A defense that stands ready before its victim."""

    @abstractmethod
    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        """`recover_all` also gives what a trade-off curve needs: `if_flagged` for every image, or `by_dial`."""

    def defend(self, images: Tensor) -> Answers:
        """The defended answers, by no more work than a deployed defense does. This is what is timed."""
        return self.judge(images).recovered

    def screen(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores and the flags of crops that together cover one picture, for a defense that flags."""
        verdict = self.judge(views)
        assert verdict.score is not None and verdict.flagged is not None
        return verdict.score, verdict.flagged

    def answers(self, images: Tensor, values: Sequence[float]) -> list[Answers]:
        """The defended answers at each of these values of the dial, for a defense that has one."""
        raise NotImplementedError

    def turn(self, value: float) -> None:
        """Operate at this value of the dial from now on."""
        raise NotImplementedError

    def certify(self, images: Tensor) -> Tensor | None:
        """Whether each image's defended answer provably withstands any patch within the defense's bound."""
        return None

    def stages(self, image: Tensor) -> dict[str, Tensor]:
        """What the defense makes of one (3, H, W) image, step by step, for the report."""
        return {}

    def export(self, folder: Path) -> None:  # noqa: B027 (a defense that fits nothing has nothing to write)
        """Write what was fitted."""

    def describe(self) -> dict[str, Any]:
        """Facts for the report. `threshold` is the score above which an image is flagged."""
        return {}

    def review(self) -> list[str]:
        """Warnings for the terminal and the report."""
        return []


class Defense(Schema):
    """The `defense` group."""

    on_classifiers: ClassVar[bool] = True
    on_detectors: ClassVar[bool] = True
    dial: ClassVar[str | None] = None  # The name of its field of the type Dial.

    name: str

    @property
    def candidates(self) -> tuple[float, ...]:
        """The dial's values. Of several, task=evaluate chooses one on validation images; other tasks take the first."""
        return tuple(dict.fromkeys(getattr(self, self.dial))) if self.dial else ()

    @property
    def is_fitted(self) -> bool:
        """Whether it learns from the job's training images."""
        return False

    def known_images(self) -> set[str]:
        """Return the marks of the photographs that a ready-made defense was fitted on."""
        return set()

    def check(self, bench: Workbench) -> None:
        """Raise InputError, before any job starts, if the defense does not suit the victim or the images."""

    @abstractmethod
    def guard(self, bench: Workbench) -> Guard:
        """Fit whatever the store lacks."""


def patch_side(given: int | None, bench: Workbench) -> int:
    """`defense.patch_size`, for a defense that has to know how large a patch can be."""
    if given and given > min(bench.victim.image_size):
        raise InputError(f"defense.patch_size={given} exceeds the image's side of {min(bench.victim.image_size)} px.")
    return given or bench.patch_bound
