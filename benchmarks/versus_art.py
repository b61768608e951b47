"""Time to 80% success, against the Adversarial Robustness Toolbox's AdversarialPatchPyTorch."""

import itertools
import sys
import time

import numpy as np
import timm
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier

from benchmarks.common import fresh_job, photographs, success, timed_fit
from patchsweep.attacks.universal import UniversalPatch
from patchsweep.data.example import load_batch
from patchsweep.evaluation.job import Evaluation
from patchsweep.transforms.patch import Patch, outline, to_bytes

GOAL = 0.8
# ART is stopped at this multiple of our time, which makes the ratio a lower bound.
CAP = 10.5
IMAGES_BETWEEN_CHECKS = 800
# Optimiser, learning rate and batch size. ART's default, Adam at 5.0 in batches of 16, stays near 1%.
ART_SETTINGS = [("Adam", 0.1, 2), ("pgd", 0.03, 2), ("pgd", 0.01, 2)]


def our_time(data: list[str]) -> float:
    """The rate decays over a fit, so each budget is a fit of its own."""
    for steps in (200, 250, 300, 400, 600, 800):
        with fresh_job(*data, f"attack.steps={steps}") as job:
            [candidate], seconds = timed_fit(job)
            rate = success(job, candidate)
        print(f"patchsweep, {2 * steps} images: {rate:.1%} in {seconds:.1f} s", flush=True)
        if rate >= GOAL:
            return seconds
    sys.exit("patchsweep did not reach the goal")


def art_time(job: Evaluation, optimizer: str, rate: float, batch_size: int, limit: float) -> tuple[float, bool]:
    """Seconds inside ART's `generate`, on images decoded beforehand, and whether the goal was reached."""
    torch.manual_seed(0)
    np.random.seed(0)
    victim, [target] = job.victim, job.targets
    size = job.attack.specs(victim, job.threat, job.targets)[0].size
    classifier = PyTorchClassifier(
        timm.create_model(victim.name, pretrained=True).eval(),
        torch.nn.CrossEntropyLoss(),
        input_shape=(3, 224, 224),
        nb_classes=1000,
        clip_values=(0, 1),
        preprocessing=(np.float32(victim.preprocessing.mean), np.float32(victim.preprocessing.std)),
        device_type="cpu",
    )
    attack = AdversarialPatchPyTorch(
        classifier,
        rotation_max=job.threat.support.rotation[1],
        scale_min=job.threat.support.scale[0],
        scale_max=job.threat.support.scale[1],
        learning_rate=rate,
        optimizer=optimizer,
        batch_size=batch_size,
        max_iter=1,
        patch_shape=(3, size, size),
        patch_type="circle",
        verbose=False,
    )
    train = load_batch(job.splits.train, victim.preprocessing).split(IMAGES_BETWEEN_CHECKS)
    seconds, best, seen = 0.0, 0.0, 0
    for images in itertools.cycle(train):
        started = time.perf_counter()
        colour, _ = attack.generate(images.numpy(), np.full(len(images), target))
        seconds, seen = seconds + time.perf_counter() - started, seen + len(images)
        patch = Patch(to_bytes(torch.cat([torch.from_numpy(colour), outline("circle", size)])), "circle")
        best = max(best, success(job, UniversalPatch(target, patch)))
        if best >= GOAL or seconds >= limit:
            break
    # ART's own pasting, in case ours were unkind to its patch.
    patched = attack.apply_patch(load_batch(job.splits.test, victim.preprocessing).numpy(), scale=0.3)
    own = (classifier.predict(patched).argmax(axis=1) == target).mean()
    print(f"ART {optimizer} {rate} batch {batch_size}, {seen} images: best {best:.1%} in {seconds:.0f} s", end=" ")
    print(f"(last patch, pasted by ART: {own:.1%})", flush=True)
    return seconds, max(best, own) >= GOAL


def main(folder: str) -> None:
    ours = our_time(photographs(folder))
    with fresh_job(*photographs(folder)) as job:
        seconds, reached = min(art_time(job, *settings, limit=CAP * ours) for settings in ART_SETTINGS)
    print(f"ART takes {'' if reached else 'more than '}{seconds / ours:.1f}× as long")


if __name__ == "__main__":
    main(sys.argv[1])
