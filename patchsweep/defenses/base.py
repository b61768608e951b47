"""What every defense offers. A `Defense` holds settings; fitted to a victim, it gives a `DefendedModel`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pandas as pd
import torch
from pydantic import Field, model_validator
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.example import Example, check_batch, load_batch
from patchsweep.data.splits import Splits, known_images, training_record
from patchsweep.defenses.stand_ins import (
    change_penalty,
    contrast_penalty,
    smoothness_penalty,
    through_victim_calls,
    victim_inputs,
)
from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.devices import float32_arithmetic, seeded
from patchsweep.runtime.fingerprints import code_fingerprint, is_shipped
from patchsweep.runtime.hashing import digest, pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many, Option, qualified_name
from patchsweep.tasks import TASKS
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.record import write_with_victim

# An attack on one image averages over so many draws of a random defense. It has to defeat more, since it tries often.
DRAWS, JUDGED_DRAWS = 4, 16
# Enough to notice a defense that chooses among just a few outcomes.
TRIED_DRAWS = 12
T = TypeVar("T")
# A hyperparameter's one value, or the values to tune it over, with the usual one first.
Candidates = Annotated[Many[T], Field(min_length=1, max_length=64, validate_default=True)]
PatchSize = Annotated[int, Field(ge=1)] | None


@dataclass(frozen=True)
class DefenseOutput:
    """One value per image, on the CPU. The fields from `score` on are those of a defense that detects attacks."""

    recovered: Predictions  # With the defense in place.
    prediction: Predictions | None = None  # The victim's own.
    by_value: Sequence[Predictions] = ()  # `recovered` at each value of the hyperparameter that was asked for.
    score: Tensor | None = None
    flagged: Tensor | None = None
    if_flagged: Sequence[Tensor | None] | None = None  # What recovery gives, where it was run.
    passes: Sequence[int | None] | None = None  # The victim's forward passes that recovery took.
    mask: Tensor | None = None  # (N, H, W): the pixels that recovery replaced.


@dataclass(frozen=True)
class DefenseState:
    """What a defense learned from its fit: weights, JSON-like facts, and any training curves."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    epochs: pd.DataFrame | None = None


class Defense(Option, ABC):
    """The `defense` group."""

    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    # The name of its field of the type Candidates, which trades recovered predictions against lost ones.
    hyperparameter: ClassVar[str | None] = None

    @model_validator(mode="after")
    def _check_hyperparameter(self) -> Self:
        values = getattr(self, self.hyperparameter, None) if self.hyperparameter else ()
        if not isinstance(values, tuple) or not all(isinstance(value, int | float) for value in values):
            raise InputError(f"A hyperparameter is a field of numbers: `{self.hyperparameter}: Candidates[float]`.")
        return self

    def as_json(self) -> dict[str, Any]:
        """Return the settings. A network or a function among them goes by its name."""
        return self.model_dump(mode="json", fallback=qualified_name)

    @property
    def candidates(self) -> tuple[float, ...]:
        """The hyperparameter's values. An evaluation chooses one on validation images; otherwise the first holds."""
        return tuple(dict.fromkeys(getattr(self, self.hyperparameter))) if self.hyperparameter else ()

    @property
    def is_fitted(self) -> bool:
        """Whether it learns from the training images."""
        return False

    def known_images(self) -> set[str]:
        """Return the hashes of the photographs that a ready-made defense was fitted on."""
        return set()

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        """Raise InputError, before any job starts, if the defense does not suit the victim or the images."""

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        """Return all that `wrap` needs besides the settings. `splits` holds no test image."""
        return DefenseState()

    @abstractmethod
    def wrap(self, victim: Victim, state: DefenseState) -> DefendedModel: ...

    def fit(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefendedModel:
        state = self.learn(victim, threat, splits, runtime)
        if self.is_fitted and not known_images(state.facts):  # So that a later test can leave these images out.
            state = replace(state, facts=state.facts | training_record(splits.train + splits.validation))
        return self.wrap(victim, state)


class DefendedModel:
    """A victim behind a fitted defense. It never changes: `at` gives a copy for another hyperparameter value."""

    # Whether `run` gives the victim's own predictions as a by-product.
    gives_undefended: ClassVar[bool] = False
    file_name: ClassVar[str] = layout.DEFENSE

    def __init__(self, defense: Any, victim: Victim, state: DefenseState) -> None:
        self.defense, self.victim, self.state = defense, victim, state
        self.values: Sequence[Any] = defense.candidates or (None,)
        self._value = self.values[0]

    @property
    def value(self) -> Any:
        """The hyperparameter's value in use."""
        return self._value

    @property
    def threshold(self) -> float | None:
        """The score above which an image is flagged, for a defense that detects attacks."""
        return None

    def at(self, value: float) -> Self:
        other = copy.copy(self)
        other._value = value
        return other

    @property
    def tuned_defense(self) -> Defense:
        """The settings, with the value in use as the hyperparameter's only one."""
        key = self.defense.hyperparameter
        return self.defense.model_copy(update={key: (self.value,)}) if key else self.defense

    @property
    def fingerprint(self) -> str:
        return digest(self.fit_fingerprint, self.value)

    @cached_property
    def fit_fingerprint(self) -> str:
        """A digest of all that shapes the predictions, except the hyperparameter."""
        defense, weights = self.defense, {name: pixels_digest(one) for name, one in self.state.tensors.items()}
        left_out = ["name", defense.hyperparameter, *["path"] * is_shipped(defense)]
        settings = {key: value for key, value in defense if key not in left_out}
        code = code_fingerprint((type(defense), settings, defense.__pydantic_private__))
        response = pixels_digest(self.at(self.values[0]).response().half())
        return digest(code, response, weights, self.state.facts, self.victim.fingerprint)

    def response(self) -> Tensor:
        """Return any output of the defense alone for a fixed image. It shows a file or a variable that it reads."""
        return torch.zeros(1)

    def response_sample(self) -> list[float]:
        values = self.response().flatten()
        return values[torch.linspace(0, len(values) - 1, min(len(values), 256)).long()].tolist()

    def __call__(self, images: Tensor) -> DefenseOutput:
        """Defend (N, 3, H, W) floats in [0, 1] of the victim's size, on the device that they are on."""
        check_batch(images)
        if images.shape[2:] != (size := self.victim.image_size):
            raise InputError(
                f"The defense was fitted for images of {size[0]} × {size[1]} px, and these have "
                f"{images.shape[2]} × {images.shape[3]}. Its `read` resizes and crops image files as the fit did."
            )
        # Even a move to the same device visits every layer, which costs as much as Saliuitl's detector.
        if self.victim.device != images.device:
            self.victim.to(images.device)
        with float32_arithmetic():
            output = self.run((images := images.detach().float()).clone())
            return output if self.gives_undefended else replace(output, prediction=self.victim.predict(images))

    def predict(self, images: Tensor) -> Predictions:
        """Return the defended predictions, by no more work than a deployed defense does."""
        return self.run(images.clone()).recovered

    def run(self, images: Tensor, *, all_values: bool = False) -> DefenseOutput:
        """Defend a batch. `all_values` asks for every candidate of the hyperparameter, as tuning needs."""
        values = self.values if all_values else (self.value,)
        by_value = self.predict_batch(images, values)
        return DefenseOutput(by_value[values.index(self.value)], by_value=by_value)

    def predict_batch(self, images: Tensor, values: Sequence[Any]) -> list[Predictions]:
        rows = [self.predict_at(image, values) for image in images]
        return [self.victim.task.collate(column) for column in zip(*rows, strict=True)]

    def predict_at(self, image: Tensor, values: Sequence[Any]) -> list[Tensor]:
        """Return one (3, H, W) image's prediction at each value, sharing what work can be shared between them."""
        raise NotImplementedError

    def purify(self, images: Tensor) -> Tensor:
        """Return the images that the victim gets to see, for a defense that changes pixels."""
        return images

    def differentiable(self, images: Tensor) -> Any:
        """Return the victim's outputs for an attack to follow. The gradient passes straight through `purify`."""
        with torch.no_grad(), float32_arithmetic():
            change = self.purify(images.detach().clone()) - images
        return self.victim(images + change)

    @property
    def is_costly(self) -> bool:
        return False

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        """Return what an aware attack tries. These need nothing but `purify`, or else `predict`."""
        if type(self).purify is not DefendedModel.purify:
            # Where a mask covers the patch, a straight-through gradient has no effect to learn from.
            unchanged = StandIn("unchanged input", self.victim, partial(change_penalty, self.purify))
            found = [StandIn("straight through", self.differentiable), unchanged]
        elif type(self).differentiable is not DefendedModel.differentiable:
            found = [StandIn("own gradient", self.differentiable)]
        else:
            found = [StandIn("sampled inputs", partial(through_victim_calls, self.victim, self.predict))]
        # These know nothing of the defense, and pass many that look for a patch.
        return [
            *found,
            StandIn("smooth", self.victim, smoothness_penalty, 0.3),
            StandIn("muted", self.victim, contrast_penalty),
        ]

    def predictors(self) -> list[Callable[[Tensor], Predictions]]:
        return [self.predict] * (JUDGED_DRAWS if self.is_random else 1)

    @cached_property
    def is_random(self) -> bool:
        """Whether the victim gets other inputs when the same image is defended again."""
        if is_shipped(self):
            return False
        image, seen = self.victim.probe()[0], []
        for seed in range(TRIED_DRAWS):
            with seeded(seed, image.device), torch.no_grad():
                seen.append(digest(list(map(pixels_digest, victim_inputs(self.victim, self.predict, image)))))
        return len(set(seen)) > 1

    def without_defense(self) -> DefendedModel:
        return self.bare(self.victim)

    def bare(self, victim: Victim) -> DefendedModel:
        from patchsweep.defenses.none import Undefended  # That module needs this one.

        return Undefended(victim)

    def screen(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores and the flags of crops that together cover one picture, for a defense that flags."""
        output = self.run(views)
        assert output.score is not None and output.flagged is not None
        return output.score, output.flagged

    def can_certify(self, threat: ThreatModel) -> bool:
        return False

    def certify(self, images: Tensor) -> Tensor:
        """Return whether each image's prediction provably withstands any patch within the defense's bound."""
        raise NotImplementedError

    def stages(self, image: Tensor) -> dict[str, Tensor]:
        """Return what the defense makes of one (3, H, W) image, step by step, for the report."""
        if type(self).purify is DefendedModel.purify:
            return {}
        [purified] = self.purify(image[None].clone())
        return {"input": image, "mask": (purified != image).any(dim=0), "filled": purified}

    def read(self, *files: str | PathLike[str]) -> Tensor:
        """Return image files as a batch, prepared as for the victim in a sweep."""
        examples = [Example(Path(file).expanduser(), "", "").kept_if_sized(self.victim.image_size) for file in files]
        return load_batch(examples, self.victim.preprocessing).contiguous()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the file that `patchsweep.load_defense` and defense=saved read. It holds no path of the user's."""
        settings = self.tuned_defense.as_json() | {"_target_": qualified_name(self.defense)}
        about = {"defense": settings, "facts": self.state.facts, "defense_response": self.response_sample()}
        write_with_victim(Path(path).expanduser(), self.state.tensors, about, self.victim)

    def export(self, folder: Path) -> None:
        self.save(folder / self.file_name)
        if self.state.epochs is not None:
            self.state.epochs.to_parquet(folder / layout.EPOCHS)

    def describe(self) -> dict[str, Any]:
        """Return facts for the report."""
        if not (key := self.defense.hyperparameter):
            return {"summary": ""}
        facts = {"dial": {"key": key, "values": self.values, "value": self.value}}
        return facts | {"summary": f"It runs with defense.{key}={self.value:g}."}

    def warnings(self, threat: ThreatModel) -> list[str]:
        return []


def patch_side(given: int | None, victim: Victim, threat: ThreatModel) -> int:
    """Return `defense.patch_size`, for a defense that has to know how large a patch can be."""
    if given and given > min(victim.image_size):
        raise InputError(f"defense.patch_size={given} exceeds the image's side of {min(victim.image_size)} px.")
    return given or threat.patch_bound
