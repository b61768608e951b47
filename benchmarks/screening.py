"""Testing with and without screening: the time, and whether any record differs.

Usage: python -m benchmarks.screening FOLDER [override ...]
"""

import shutil
import sys
import time
from dataclasses import replace

import pandas as pd

from benchmarks.common import fresh_job, photographs, timed_fit
from patchsweep.victims.clean import clean_predictions


def main(folder: str, *overrides: str) -> None:
    grid = ["test.rotation=[90]", "test.scale=[0.15]", "attack.steps=100", "trainer.accelerator=auto"]
    with fresh_job(*photographs(folder), *grid, *overrides) as job:
        timed_fit(job)
        clean_predictions(job.victim, job.splits.test, job.runtime)
        seconds, rows, store = {}, {}, job.runtime.store
        for screen in (False, True):
            shutil.rmtree(store / "results", ignore_errors=True)
            own, started = replace(job, grid=job.grid.model_copy(update={"screen": screen})), time.perf_counter()
            own.run(store / str(screen))
            seconds[screen] = time.perf_counter() - started
            rows[screen] = pd.read_parquet(store / str(screen) / "records.parquet")
    differing = len(rows[True].compare(rows[False]))
    print(
        f"{len(rows[True]):,} records: {seconds[False]:.0f} s in plain float32 and {seconds[True]:.0f} s screened",
        end=", ",
    )
    print(f"{seconds[False] / seconds[True]:.2f}×; {differing} differ")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(*sys.argv[1:])
