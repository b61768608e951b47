"""Running a model on attacked images that no fit has seen, once: every result is kept in the store."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from patchsweep.attacks.base import Perturbation
from patchsweep.data.example import Example
from patchsweep.data.results import Request, compute_missing, short_key
from patchsweep.defenses.base import DefendedModel
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.hashing import pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.axes import Cell, fixed_values
from patchsweep.transforms.ranges import Support


@dataclass(frozen=True, eq=False)
class Trial:
    """One perturbation in several cells. In the as-in-training cell, `all_values` tries every hyperparameter value."""

    perturbation: Perturbation
    cells: Mapping[Cell, Support]
    all_values: bool

    def asks_all_values(self, cell: Cell) -> bool:
        return self.all_values and not cell


@dataclass(frozen=True)
class Evaluator:
    model: DefendedModel
    examples: Sequence[Example]
    runtime: Runtime
    batch_size: int
    label: str = "Testing"

    def run(self, trials: Sequence[Trial]) -> dict[Trial, Request]:
        """Compute the rows that the store lacks, and return where to read each trial's."""
        requests = {trial: self._request(trial) for trial in trials}
        self._compute(list(requests.values()))
        return requests

    def certified(self) -> pa.ChunkedArray:
        def certify(_batch: list[Example], images: Tensor) -> dict[str, Any]:
            return {"certified": self.model.certify(images.to(self.runtime.device)).tolist()}

        table = ChunkedTable(self.runtime.store, {"certified": self.model.fingerprint})
        self._compute([request := Request(table, [example.identity for example in self.examples], {"": certify})])
        return request.read()["certified"]

    def _compute(self, requests: Sequence[Request]) -> None:
        victim = self.model.victim.to(self.runtime.device)
        compute_missing(requests, self.examples, victim.preprocessing, self.runtime, self.label, self.batch_size)

    def _request(self, trial: Trial) -> Request:
        model, conditions = self.model, {}
        for cell, support in trial.cells.items():
            all_values = trial.asks_all_values(cell) and bool(model.defense.candidates)
            name = short_key(fixed_values(cell), asdict(support), model.values if all_values else model.value)
            conditions[name] = partial(self._rows, trial.perturbation, cell, support, all_values)
        table = ChunkedTable(self.runtime.store, {"model": model.fit_fingerprint, "attack": trial.perturbation.recipe})
        return Request(table, [trial.perturbation.keys.get(example) for example in self.examples], conditions)

    def _rows(
        self,
        perturbation: Perturbation,
        cell: Cell,
        support: Support,
        all_values: bool,
        batch: list[Example],
        clean: Tensor,
    ) -> dict[str, Any]:
        # A user's attack or defense may work in place, and other cells need these images too.
        images, placements = perturbation.apply(batch, clean.to(self.runtime.device, copy=True), cell, support)
        output, task = self.model.run(images.clone(), all_values=all_values), self.model.victim.task
        if len(by_value := output.by_value or [output.recovered]) != (len(self.model.values) if all_values else 1):
            raise ValueError("With all_values, a defense's `run` must fill by_value for each of its values.")
        by_image = task.to_arrow(one for row in zip(*by_value, strict=True) for one in row)
        offsets = np.arange(len(batch) + 1) * len(by_value)
        columns: dict[str, Any] = {"by_value": pa.ListArray.from_arrays(offsets, by_image)}
        if output.prediction is not None:
            columns["undefended"] = task.to_arrow(output.prediction)
        if output.score is not None:
            if self.model.threshold is None:
                raise ValueError("A defense that gives scores needs the property `threshold`, above which it flags.")
            columns["score"] = output.score.double().numpy()
        if output.if_flagged is not None:
            columns |= {"if_flagged": task.to_arrow(output.if_flagged), "passes": pa.array(output.passes, pa.int32())}
        if placements:
            columns |= {name: values.cpu().numpy() for name, values in placements._asdict().items()}
        if not cell:
            # In threads, since a GPU classifies an image sooner than one core hashes it.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                columns["digest"] = [one[:16] for one in pool.map(pixels_digest, images.cpu())]
        return columns
