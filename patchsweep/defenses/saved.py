"""`defense=saved`: any defense, as it was fitted, tuned and saved."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, InstanceOf
from safetensors.torch import load_file

from patchsweep.conf import defaults_of
from patchsweep.data.splits import Splits, known_images
from patchsweep.defenses.base import DefendedModel, Defense, DefenseState
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import UserPath, imported
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.record import check_same_victim, read_with_victim


class SavedDefense(Defense):
    path: UserPath
    own: InstanceOf[Defense] | None = Field(None, exclude=True)

    def known_images(self) -> set[str]:
        about = read_saved(self.path)
        return known_images(about.get("facts", about))

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        self.wrap(victim, DefenseState())

    def wrap(self, victim: Victim, state: DefenseState) -> DefendedModel:
        return load(self.path, victim, self.own)


def read_saved(path: Path) -> dict[str, Any]:
    if not {"defense", "ensemble"} & set(about := read_with_victim(path)):
        raise InputError(
            f"{path} is not a saved defense. Give the defense.safetensors or detector.safetensors of a run."
        )
    return about


def load(path: Path, victim: Victim, own: Defense | None = None) -> DefendedModel:
    """Read a saved defense. `own` is the user's class or function, since a file must not name code to run."""
    if "ensemble" in (about := read_saved(path)):
        return Saliuitl.load(path, victim)
    settings = dict(about["defense"])
    target = settings.pop("_target_")
    if own is not None:
        key = str(own.hyperparameter)
        defense = own.model_copy(update={key: tuple(settings[key])}) if key in settings else own
        if defense.as_json() | {"name": settings["name"]} != settings:
            raise InputError(f"{path} was saved from another defense, {target} with {settings}. Pass that one.")
    elif not defaults_of(target) or {"function", "path"} & set(settings) or ".defenses." not in target:
        raise InputError(f"{path} holds your own defense, {settings['name']}. Pass it to load_defense as defense=.")
    else:
        defense = imported(target).parse(settings)
    check_same_victim(about, victim)
    model = defense.wrap(victim, DefenseState(load_file(path), about["facts"]))
    # The mean lets a few pixels round to another step.
    if np.abs(np.subtract(model.response_sample(), about["defense_response"])).mean() > 1e-3:
        raise InputError(f"{path} was saved from another defense: {settings['name']} gave other images. Fit it again.")
    return model
