"""What each `task=` does."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from patchsweep.tasks.settings import Settings

# Named, not imported, so that --help and a misspelt key do not wait for PyTorch.
JOBS = {
    "evaluate": "patchsweep.tasks.evaluate:Evaluation",
    "scan": "patchsweep.tasks.scan:Scan",
    "finetune": "patchsweep.tasks.finetune:Finetune",
    "train_detector": "patchsweep.tasks.train_detector:TrainDetector",
}
# These run no jobs, and work on the files of earlier sweeps.
READERS = {"report": "patchsweep.tasks.report:ReportTask", "dashboard": "patchsweep.tasks.dashboard:DashboardTask"}


class CheckedJob(Protocol):
    @property
    def settings(self) -> "Settings": ...

    def run(self, folder: Path) -> None: ...


def checked_job(config: dict[str, Any]) -> CheckedJob:
    """Raise InputError for whatever is wrong with the job."""
    return pkgutil.resolve_name(JOBS[config["task"]]).checked(config)
