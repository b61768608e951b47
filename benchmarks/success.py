"""Success after 800 training images: the default on toaster, and the default against other optimiser settings."""

import statistics
import sys

from benchmarks.common import fresh_job, photographs, success, timed_fit

# Toaster is left out, so that its figure is not one that the defaults are chosen on.
TARGETS = "target.classes=[banana,cellular telephone,tabby]"
STEPS = "attack.steps=400"
SETTINGS = {
    "default": [],
    "momentum 0.9, temperature 1": ["attack.momentum=0.9", "attack.temperature=1"],
    "plain descent at 5.0": ["attack.optimizer=sgd"],
}


def report(label: str, overrides: list[str], seeds: int) -> None:
    rates = []
    for seed in range(seeds):
        with fresh_job(*overrides, f"seed={seed}") as job:
            rates += [success(job, candidate) for candidate in timed_fit(job)[0]]
    print(f"{label}: mean {statistics.mean(rates):.1%} of {' '.join(f'{rate:.1%}' for rate in rates)}", flush=True)


def main(folder: str) -> None:
    report("toaster, default", [*photographs(folder), STEPS], seeds=3)
    for label, overrides in SETTINGS.items():
        report(label, [*photographs(folder), STEPS, TARGETS, *overrides], seeds=2)


if __name__ == "__main__":
    main(sys.argv[1])
