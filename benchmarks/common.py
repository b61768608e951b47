"""Jobs built from the program's own configs, so that the benchmarks time the code that users run."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from hydra import compose, initialize_config_module

from patchsweep.attacks.universal import UniversalPatch
from patchsweep.cli.arguments import for_hydra
from patchsweep.cli.planning import plain
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.trials import PlacedPatches
from patchsweep.runtime.quiet import quieten_libraries
from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.evaluation.job import Evaluation


def photographs(folder: str) -> list[str]:
    """800 photographs to train on and 200 others to test on."""
    split = ["data.max_images=1000", "data.test_fraction=0.2", "data.validation_fraction=0"]
    return ["data=folder", f"data.root={folder}", "data.labels=false", *split]


@contextmanager
def fresh_job(*overrides: str) -> Iterator[Evaluation]:
    """A checked job with an empty store."""
    quieten_libraries()
    with tempfile.TemporaryDirectory() as store:
        with initialize_config_module("patchsweep.conf", version_base="1.3"):
            fixed = [f"store={store}", "trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
            config = plain(compose("config", for_hydra([*fixed, *overrides])))
        yield checked_evaluation(config)


def timed_fit(job: Evaluation) -> tuple[list[UniversalPatch], float]:
    started = time.perf_counter()
    candidates = patches_of(job)
    return candidates, time.perf_counter() - started


def success(job: Evaluation, candidate: UniversalPatch) -> float:
    """On the test images, placed as in training."""
    evaluator = Evaluator(job.victim, job.fit_defense(), 16)
    trials = PlacedPatches(job.bench, {Cell(): job.threat.support}, [candidate])
    records = pa.concat_tables(evaluator.records(job.splits.test, trials)).to_pandas()
    return float(records.success[records.eligible].mean())


def measured_command(folder: Path, *overrides: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of the whole program, run in `folder`."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "patchsweep", *overrides], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed")
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
