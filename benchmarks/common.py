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

from patchsweep.attacks.universal import UniversalPatch, placed
from patchsweep.cli.arguments import for_hydra
from patchsweep.cli.planning import plain
from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.evaluation.job import Evaluation
from patchsweep.evaluation.scoring import records
from patchsweep.runtime.quiet import quieten_libraries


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
    candidates = job.attack.patches(job.undefended, job.threat, job.targets, job.splits.train, job.runtime)
    return candidates, time.perf_counter() - started


def success(job: Evaluation, candidate: UniversalPatch) -> float:
    """On the test images, placed as in training."""
    test, cells = job.splits.test, {(): job.threat.support}
    perturbations = placed([candidate], job.victim, job.threat, test, job.runtime)
    tables = records(job.evaluator(job.undefended, test), job.undefended, perturbations, cells, job.threat)
    rows = pa.concat_tables(tables).to_pandas()
    return float(rows.success[rows.eligible].mean())


def measured_command(folder: Path, *overrides: str, source: Path | None = None) -> tuple[float, float]:
    """The seconds and the peak megabytes of the whole program, run in `folder` from any other `source`."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "patchsweep", *overrides], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed")
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
