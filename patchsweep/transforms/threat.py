"""What the attacker may do."""

from dataclasses import dataclass

from patchsweep.transforms.ranges import Support
from patchsweep.transforms.scenarios import Scenario


@dataclass(frozen=True)
class ThreatModel:
    support: Support
    scenario: Scenario = "single"
    any_class: bool = False  # On a detector, patches are tested on boxes of any class, and not just the target's.
    patch_bound: int = 0  # The side of an upright square that holds any one patch, for the defenses that need it.
