"""What each `task=` does."""

import pkgutil
from pathlib import Path
from typing import Any, Protocol

# Named, not imported, so that --help and a misspelt key do not wait for PyTorch.
JOBS = {
    "evaluate": "patchsweep.commands.evaluate:checked",
    "scan": "patchsweep.commands.scan:Scan.checked",
    "finetune": "patchsweep.commands.finetune:Finetune.checked",
    "train_detector": "patchsweep.commands.train_detector:TrainDetector.checked",
}
# These run no jobs, and work on the files of earlier sweeps.
READERS = {
    "report": "patchsweep.commands.report:ReportTask",
    "dashboard": "patchsweep.commands.dashboard:DashboardTask",
}


class CheckedJob(Protocol):
    def run(self, folder: Path) -> None: ...


def checked_job(config: dict[str, Any]) -> CheckedJob:
    """Raise InputError for whatever is wrong with the job."""
    return pkgutil.resolve_name(JOBS[config["task"]])(config)
