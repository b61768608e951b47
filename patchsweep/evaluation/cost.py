"""A defense's time and passes of the victim for one image. Times vary, so they stay out of the records."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from torch import Tensor

from patchsweep.defenses.base import Guard
from patchsweep.evaluation.examples import Shown
from patchsweep.files import replacing
from patchsweep.victims.base import Victim

MOST_TRIES, ENOUGH_SECONDS = 3, 0.5


def save_costs(path: Path, victim: Victim, guard: Guard, shown: Iterable[Shown]) -> None:
    """One row for the clean and one for the attacked version of each image, judged alone."""
    rows = []
    for one in shown:
        for kind, image in (("clean", one.clean[None]), ("attacked", one.attacked[None])):
            rows.append((one.example.name, kind, *_compared(victim, guard, image)))
    with replacing(path) as partial:
        pd.DataFrame(rows, columns=["image", "kind", "undefended_seconds", "seconds", "passes"]).to_parquet(partial)


def _compared(victim: Victim, guard: Guard, image: Tensor) -> tuple[float, float, int]:
    """Return the undefended and the defended seconds, each the best of equally many tries in turn, and the passes."""
    victim.predict(image)  # The first pass at a new batch size is slow.
    undefended: list[float] = []
    defended: list[float] = []
    while len(defended) < MOST_TRIES and sum(defended) < ENOUGH_SECONDS:
        undefended.append(_measured(victim, victim.predict, image)[0])
        seconds, passes = _measured(victim, guard.defend, image)
        defended.append(seconds)
    return min(undefended), min(defended), passes


def _measured(victim: Victim, answer: Callable[[Tensor], object], image: Tensor) -> tuple[float, int]:
    """Answers come back on the CPU, so the clock waits for a GPU."""
    sizes = []
    with victim.register_forward_pre_hook(lambda _victim, inputs: sizes.append(len(inputs[0]))):
        started = time.perf_counter()
        answer(image)
        return time.perf_counter() - started, sum(sizes)
