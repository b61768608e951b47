"""A training step on the prepared victim against the same step on the model as timm gives it."""

import statistics
import sys
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import timm
import torch
from torch import Tensor, nn

from benchmarks.common import fresh_job, timed_fit
from patchsweep.attacks.bank import PatchBank
from patchsweep.victims.classifier import Classifier

# Short fits in turn, so that a drift in the machine's speed hits all alike. A fit's 16 timed steps span one decoding.
ROUNDS, STEPS = 10, 20


class Timed:
    """Stands in for a model under attack, and notes when each of its passes starts and ends."""

    def __init__(self, victim: Classifier, plain: nn.Module | None) -> None:
        self.victim, self.plain = victim, plain
        self.marks: dict[str, list[float]] = defaultdict(list)

    def mark(self, event: str) -> Any:
        return lambda *_: self.marks[event].append(time.perf_counter())

    def attach(self) -> Any:
        return lambda bank: setattr(bank, "run_victim", self.differentiable)

    def differentiable(self, images: Tensor) -> Tensor:
        self.mark("forward")()
        victim = self.victim
        logits = self.plain((images - victim.mean) / victim.std) if self.plain else victim(images)
        self.mark("forward end")()
        logits.register_hook(self.mark("backward"))
        images.register_hook(self.mark("backward end"))
        return logits

    def steps(self) -> list[tuple[float, float]]:
        """Seconds from each step to the next, with Lightning's loop and any decoding, and those inside the victim."""
        start, *inner = (self.marks[event] for event in ("forward", "forward end", "backward", "backward end"))
        times = zip(start, *inner, start[1:], strict=False)
        return [(following - a, b - a + d - c) for a, b, c, d, following in times][3:]


def main(names: list[str]) -> None:
    for name in names:
        plain = timm.create_model(f"{name}.tv_in1k", pretrained=True).eval()
        models = {"unprepared": plain, "prepared": None}
        steps = defaultdict(list)
        for _ in range(ROUNDS):
            for label, model in models.items():
                with fresh_job(f"victim={name}", f"attack.steps={STEPS}") as job:
                    timed = Timed(job.victim, model)
                    with patch.object(PatchBank, "on_fit_start", timed.attach()):
                        timed_fit(job)
                    steps[label] += timed.steps()

        # Images are decoded before every sixteenth step: the median leaves that out, and the total counts it.
        medians = {label: statistics.median(whole for whole, _ in times) for label, times in steps.items()}
        for label, times in steps.items():
            share = statistics.median(inside / whole for whole, inside in times)
            overall = sum(inside for _, inside in times) / sum(whole for whole, _ in times)
            print(
                f"{name} {label}: {1000 * medians[label]:.0f} ms a step, {medians['unprepared'] / medians[label]:.2f}×,"
                f" {share:.1%} in the victim ({overall:.1%} counting the decoding of images)"
            )
        victim, images = job.victim, torch.rand(8, 3, 224, 224)
        gap = (victim(images) - plain((images - victim.mean) / victim.std)).abs().max().item()
        print(f"{name}: largest difference in logits {gap:.1e}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnet18"])
