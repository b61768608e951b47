"""A victim's predictions on clean images, computed once for all the checks, fits, tests and jobs that need them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
from torch import Tensor
from torchvision.ops import box_area, remove_small_boxes

from patchsweep.data.example import Example
from patchsweep.data.results import Request, compute_missing
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.boxes import CORNERS, as_boxes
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


def references(victim: Victim, examples: Sequence[Example], runtime: Runtime) -> list[Tensor]:
    """Return what an attack takes from each image: its annotated objects, or else the clean prediction."""
    unlabelled = iter(clean_predictions(victim, [e for e in examples if e.objects is None], runtime))
    return [next(unlabelled) if e.objects is None else _objects_to_patch(victim, e) for e in examples]


def missing_from(examples: Sequence[Example]) -> str:
    """Start a sentence on what the references lack."""
    return "The annotations have" if any(e.objects is not None for e in examples) else "The victim finds"


def _objects_to_patch(victim: Victim, example: Example) -> Tensor:
    """Return them as boxes in the victim's input, the largest first."""
    boxes = as_boxes([[*box[:4], 1, box.label] for box in example.objects or () if not box.is_ignored])
    boxes[:, CORNERS] = victim.preprocessing.in_input(boxes[:, CORNERS], *example.size)
    boxes = boxes[remove_small_boxes(boxes[:, CORNERS], 1)]
    return boxes[box_area(boxes[:, CORNERS]).argsort(descending=True, stable=True)]


def with_references(victim: Victim, examples: Sequence[Example], runtime: Runtime) -> Iterator[tuple[Example, Tensor]]:
    """Predict as the pairs are needed, since a data set may be far larger than a fit."""
    for start in range(0, len(examples), LOOKAHEAD):
        part = examples[start : start + LOOKAHEAD]
        yield from zip(part, references(victim, part, runtime), strict=True)


@lru_cache(maxsize=1)
def _known(_table: object) -> dict[str, pa.Scalar]:
    return {}
