"""What every defense offers the evaluator, the scanner and Python users."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.schema import Schema
from patchsweep.victims.base import Answers

NOT_RUN = -1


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


class Guard(ABC):
    """A defense that stands ready before its victim."""

    @abstractmethod
    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        """`recover_all` also fills `if_flagged` for images that are not flagged, which a trade-off curve needs."""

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

    name: str

    @property
    def is_fitted(self) -> bool:
        """Whether it learns from the job's training images."""
        return False

    def known_images(self) -> set[str]:
        """The short digests of the photographs that a ready-made defense was fitted on."""
        return set()

    def check(self, bench: Workbench) -> None:
        """Raise InputError, before any job starts, if the defense does not suit the victim or the images."""

    @abstractmethod
    def guard(self, bench: Workbench) -> Guard:
        """Fit whatever the store lacks."""
