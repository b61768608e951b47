"""A defense's time and passes of the victim for one image. Times vary, so they stay out of the records."""

import socket
import time
from collections.abc import Callable, Iterable

import pandas as pd
import pyarrow as pa
from torch import Tensor

from patchsweep.defenses.base import DefendedModel
from patchsweep.evaluation.examples import Shown
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.hashing import pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.victims.base import Victim

MOST_TRIES, ENOUGH_SECONDS = 3, 0.5
MEASURES = ["undefended_seconds", "seconds", "passes"]


def costs(model: DefendedModel, shown: Iterable[Shown], runtime: Runtime) -> pd.DataFrame:
    """Return a row for the clean and for the attacked version of each image, each timed alone, once per machine."""
    machine = [socket.gethostname(), runtime.trainer.describe_device()]
    table, rows = ChunkedTable(runtime.store, {"cost": model.fingerprint, "machine": machine}), []
    with table.lock:
        known = {row.pop("key"): row for row in table.read().to_pylist()}
        for one in shown:
            for kind, image in (("clean", one.clean[None]), ("attacked", one.attacked[None])):
                if (key := pixels_digest(image)) not in known:
                    known[key] = dict(zip(MEASURES, _compared(model.victim, model, image), strict=True))
                    table.append(pa.Table.from_pylist([{"key": key} | known[key]]))
                    table.flush()
                rows.append({"image": one.example.name, "kind": kind} | known[key])
    return pd.DataFrame(rows, columns=["image", "kind", *MEASURES])


def _compared(victim: Victim, model: DefendedModel, image: Tensor) -> tuple[float, float, int]:
    """Return the undefended and the defended seconds, each the best of equally many tries in turn, and the passes."""
    victim.predict(image)  # The first pass at a new batch size is slow.
    undefended: list[float] = []
    defended: list[float] = []
    while len(defended) < MOST_TRIES and sum(defended) < ENOUGH_SECONDS:
        undefended.append(_measured(victim, victim.predict, image)[0])
        seconds, passes = _measured(victim, model.predict, image)
        defended.append(seconds)
    return min(undefended), min(defended), passes


def _measured(victim: Victim, predict: Callable[[Tensor], object], image: Tensor) -> tuple[float, int]:
    """Time one prediction. It comes back on the CPU, so the clock waits for a GPU."""
    sizes = []
    with victim.register_forward_pre_hook(lambda _victim, inputs: sizes.append(len(inputs[0]))):
        started = time.perf_counter()
        predict(image)
        return time.perf_counter() - started, sum(sizes)
