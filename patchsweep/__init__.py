"""Measure how image models stand up to adversarial patches, and which defense helps."""

import pkgutil
from typing import TYPE_CHECKING, Any

from patchsweep.api import ensemble_attributes, evaluate, fit_defense, load_defense, load_patch, read_sweep

if TYPE_CHECKING:
    from patchsweep.api.result import Result as Result
    from patchsweep.attacks.eot import EotAttack as EotAttack
    from patchsweep.attacks.hiding import HidingAttack as HidingAttack
    from patchsweep.attacks.per_image import PerImageAttack as PerImageAttack
    from patchsweep.defenses.base import Candidates as Candidates
    from patchsweep.defenses.preprocessing import InputDefense as InputDefense

__all__ = ["ensemble_attributes", "evaluate", "fit_defense", "load_defense", "load_patch", "read_sweep"]
# These are imported on first use, because they need PyTorch, and `patchsweep --help` does not.
_CLASSES = {
    "Result": "api.result",
    "EotAttack": "attacks.eot",
    "HidingAttack": "attacks.hiding",
    "PerImageAttack": "attacks.per_image",
    "Candidates": "defenses.base",
    "InputDefense": "defenses.preprocessing",
}
__all__ += list(_CLASSES)


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'patchsweep' has no attribute {name!r}")
    return pkgutil.resolve_name(f"patchsweep.{_CLASSES[name]}:{name}")
