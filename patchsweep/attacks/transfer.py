"""A universal patch that is trained on other models, the surrogates, and only tested on the victim."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import InstanceOf

from patchsweep.attacks.eot import OptimisedPatch
from patchsweep.attacks.stand_in import Model
from patchsweep.attacks.universal import Targets, UniversalAttack, UniversalPatch
from patchsweep.conf import FOLDER, option
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Component, Schema
from patchsweep.tasks.base import Task
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim, VictimSource

MOST_SURROGATES = 16


class TransferAttack(UniversalAttack):
    """The first surrogate prepares the training images, and sets the patch's resolution."""

    attack: InstanceOf[OptimisedPatch]
    surrogates: tuple[InstanceOf[Victim], ...]

    @classmethod
    def of(cls, attack: OptimisedPatch) -> Self:
        if len(attack.surrogates) > MOST_SURROGATES:
            raise InputError(f"attack.surrogates is over the limit of {MOST_SURROGATES} models. Shorten it.")
        surrogates = tuple(map(_loaded, attack.surrogates))
        return cls(name=attack.name, attack=attack.model_copy(update={"surrogates": ()}), surrogates=surrogates)

    def patch_shape(self) -> Shape:
        return self.attack.patch_shape()

    def aware(self, task: Task) -> None:
        """An attacker who lacks the victim cannot run its defense either."""

    def known_images(self) -> set[str]:
        return {mark for one in self.surrogates for mark in one.known_images}

    def validated_on(self, validation: Sequence[Example]) -> Self:
        return self.model_copy(update={"attack": self.attack.validated_on(self._for_first(validation))})

    def notes(self, splits: Splits) -> list[str]:
        note = "A patch from attack.surrogates shows what transfers. An attacker who has the victim may do far better."
        return [*self.attack.notes(splits), note]

    def warnings(self, victim: Victim, threat: ThreatModel, patches: Sequence[UniversalPatch]) -> list[str]:
        return self.attack.warnings(victim, threat, patches)

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        for one in self.surrogates:
            try:
                if one.task is not victim.task:
                    raise InputError(f"It is made for {one.task.name}, and the victim for {victim.task.name}.")
                if not (victim.task.places_on_objects or one.classes.has_order_of(victim.classes)):
                    raise InputError("It needs the victim's classes, in the same order.")
                train = _for(one, splits.train)
                own = [one.classes.match(victim.classes, target) for target in targets]
                self.attack.check(one, threat, own, replace(splits, train=train), runtime)
            except InputError as error:
                raise InputError(f"attack.surrogates cannot use {one.name}. {error}") from error

    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        first, *others = map(model.bare, self.surrogates)
        classes = model.victim.classes
        ours = {None if t is None else first.victim.classes.match(classes, t): t for t in targets}
        attack = self.attack.model_copy(update={"companions": tuple(others)})
        about = {"victim": some_of((one.name for one in self.surrogates), MOST_SURROGATES)}
        return [
            replace(one, target=ours[one.target], patch=replace(one.patch, about=one.patch.about | about))
            for one in attack.patches(first, threat, list(ours), self._for_first(train), runtime)
        ]

    def _for_first(self, examples: Sequence[Example]) -> list[Example]:
        return _for(self.surrogates[0], examples)


def _for(surrogate: Victim, examples: Sequence[Example]) -> list[Example]:
    """Annotations have the victim's class numbers, so a surrogate learns on its own clean boxes."""
    return [replace(example.kept_if_sized(surrogate.image_size), objects=None) for example in examples]


class _Surrogate(Schema):
    victim: Component[VictimSource]


def _loaded(given: str | dict[str, Any]) -> Victim:
    """Load an option of the `victim` group, a name as for `victim.name`, or such an option with its keys."""
    options = {path.stem: path for path in FOLDER.glob("victim/*.yaml")}
    keys = dict(given) if isinstance(given, dict) else {"victim" if given in options else "name": given}
    try:
        if (name := keys.pop("victim", "resnet18")) not in options:
            raise InputError(f"There is no victim={name}. Choose from {some_of(sorted(options), len(options))}.")
        usual = option(options[name])
        return _Surrogate.parse({"victim": usual.get("victim", usual) | keys}).victim.load()
    except InputError as error:
        raise InputError(f"attack.surrogates cannot load {given}. {error}") from error
