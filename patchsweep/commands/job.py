"""Running one job so that its folder always says how it ended."""

import logging
import os
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from patchsweep.errors import InputError, first_line
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import read_json, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    path: Path
    root: Path  # The sweep's folder.
    sweep: str
    job: int

    @property
    def is_superseded(self) -> bool:
        """Whether a later sweep has taken the folder, while this job was queued or at work."""
        return read_json(self.root / layout.PLAN)["id"] != self.sweep

    def read(self) -> dict[str, Any]:
        """Return the job's status, which is empty unless this sweep wrote it."""
        with suppress(InputError):
            if (status := read_json(self.path)).get("sweep") == self.sweep:
                return status
        return {}

    @property
    def is_finished(self) -> bool:
        return self.read().get("state") == "finished"

    def write(self, state: str, **details: object) -> None:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        where = {"host": socket.gethostname(), "visible_gpus": gpus, "threads": torch.get_num_threads()}
        with manifest.publishing(self.path.parent) as draft:
            write_json(draft / self.path.name, {"sweep": self.sweep, "job": self.job, "state": state} | where | details)


def clear_results(folder: Path) -> None:
    """Delete what a job wrote, except its status. A single run keeps its plan in the same folder."""
    kept = (layout.PLAN, layout.STATUS, layout.PART_STATUS)
    manifest.remove(folder, manifest.own_files(folder, lambda name: name not in kept, reserved=False))


def run_job(work: Callable[[Path], None], status: Status, most_deaths: int | None = None) -> bool:
    """Return whether this call finished the job.

    An error is recorded, not raised, so that the other jobs still run. An interruption stops the sweep.
    """
    folder = status.path.parent
    folder.mkdir(parents=True, exist_ok=True)
    # A launcher may start a job again while the first is still at work, or after it has finished.
    with FileLock(folder / layout.LOCK):
        earlier = status.read()
        if earlier.get("state") == "finished" or status.is_superseded:
            return False
        started, deaths = time.monotonic(), earlier.get("deaths", 0) + (earlier.get("state") == "running")

        def record(state: str, **details: str) -> None:
            status.write(state, seconds=round(time.monotonic() - started, 1), deaths=deaths, **details)

        record("running")
        clear_results(folder)
        try:
            if deaths == most_deaths:
                raise RuntimeError(f"The job was killed {deaths} times, perhaps for want of memory.")
            work(folder)
        except Exception as error:
            record("failed", error=f"{type(error).__name__}: {first_line(error)}", traceback=traceback.format_exc())
            log.error("Job %d failed: %s (the traceback is in %s)", status.job, first_line(error), status.path)
            return False
        except KeyboardInterrupt, SystemExit:
            record("interrupted")
            raise
        if status.is_superseded:
            clear_results(folder)
            return False
        record("finished")
        return True
