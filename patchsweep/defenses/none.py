"""The victim on its own."""

from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.defenses.base import Defense, Guard, Verdict
from patchsweep.victims.classifier import Classifier


class Undefended(Guard):
    def __init__(self, victim: Classifier) -> None:
        self.victim = victim

    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        prediction = self.victim.predict(images).cpu()
        return Verdict(prediction, prediction)


class NoDefense(Defense):
    def guard(self, bench: Workbench) -> Guard:
        return Undefended(bench.victim)
