"""A victim's predictions on clean images, computed once for all the checks, fits, tests and jobs that need them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
from torch import Tensor

from patchsweep.data.example import Example
from patchsweep.data.results import Request, compute_missing
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.settings import Runtime
from patchsweep.victims.base import Victim

LOOKAHEAD = 32


def clean_predictions(victim: Victim, examples: Sequence[Example], runtime: Runtime) -> list[Tensor]:
    def predict(_batch: list[Example], images: Tensor) -> dict[str, Any]:
        predictions = victim.to(runtime.device).predict(images.to(runtime.device))
        return {"prediction": victim.task.to_arrow(predictions)}

    table = ChunkedTable(runtime.store, {"clean": victim.fingerprint})
    known = _known(table.folder)
    if new := list({e.identity: e for e in examples if e.identity not in known}.values()):
        request = Request(table, [example.identity for example in new], {"": predict})
        compute_missing([request], new, victim.preprocessing, runtime, "Predicting clean images")
        # These stay Arrow values, because small tensors that are kept between forward passes pin freed heap.
        rows = request.read() if known else table.read()
        known |= zip(rows["key"].to_pylist(), rows["prediction"], strict=True)
    return [victim.task.from_plain(known[example.identity].as_py()) for example in examples]


def with_clean_predictions(
    victim: Victim, examples: Sequence[Example], runtime: Runtime
) -> Iterator[tuple[Example, Tensor]]:
    """Predict as the pairs are needed, since a data set may be far larger than a fit."""
    for start in range(0, len(examples), LOOKAHEAD):
        part = examples[start : start + LOOKAHEAD]
        yield from zip(part, clean_predictions(victim, part, runtime), strict=True)


@lru_cache(maxsize=1)
def _known(_table: object) -> dict[str, pa.Scalar]:
    return {}
