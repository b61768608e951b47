"""The victim on its own."""

from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.defenses.base import Defense, Guard, Verdict
from patchsweep.victims.base import Victim


class Undefended(Guard):
    def __init__(self, victim: Victim) -> None:
        self.victim = victim

    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        prediction = self.victim.predict(images)
        return Verdict(prediction, prediction)


class NoDefense(Defense):
    def guard(self, bench: Workbench) -> Guard:
        return Undefended(bench.victim)
