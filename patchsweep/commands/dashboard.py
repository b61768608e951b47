"""`task=dashboard`: upload sweeps from their files, and build the project's W&B workspace."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from patchsweep.commands.report import ReportTask
from patchsweep.errors import InputError
from patchsweep.report.figures import save_figures
from patchsweep.report.sweep import read_sweeps
from patchsweep.report.tracking import log_job, log_sweep
from patchsweep.report.workspace import save_workspace


class DashboardTask(ReportTask):
    def check(self) -> None:
        if self.logger.mode != "online":
            raise InputError(
                "task=dashboard writes to your W&B project, and uploads any report.runs. "
                "Add logger.mode=online to allow that."
            )
        if not find_spec("wandb_workspaces"):
            raise InputError("task=dashboard needs an optional extra. In the clone, run: pip install '.[dashboard]'")
        self.logger.check()
        for root in self.report.runs:
            read_sweeps([root], task=None)

    def run(self) -> bool:
        """Upload the sweeps, and say whether all of them arrived."""
        with TemporaryDirectory() as folder:
            url = save_workspace(self.logger) if self._upload(Path(folder)) else None
        if url:
            print(f"Dashboard: {url}")
        return url is not None

    def _upload(self, folder: Path) -> bool:
        """Upload one sweep's runs. It stops at the first failure, since the rest would each wait as long."""
        # Read one by one, so that each job keeps the name and the run that its own sweep gave it.
        sweeps = {root: read_sweeps([root], task=None) for root in self.report.runs}
        if not all(log_job(self.logger, job, folder) for sweep in sweeps.values() for job in sweep.finished):
            return False
        if evaluated := [root for root, sweep in sweeps.items() if sweep.jobs[0].settings["task"] == "evaluate"]:
            joined = read_sweeps(evaluated)
            return log_sweep(self.logger, joined, save_figures(joined, folder), folder)
        return True
