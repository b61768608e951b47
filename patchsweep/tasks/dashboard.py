"""`task=dashboard`: upload sweeps from their files, and build the project's W&B workspace."""

from importlib.util import find_spec
from pathlib import Path

from patchsweep.errors import InputError
from patchsweep.report.figures import save_figures
from patchsweep.report.sweep import read_sweeps
from patchsweep.report.tracking import log_job, log_sweep
from patchsweep.report.workspace import save_workspace
from patchsweep.tasks.report import ReportTask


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
        if self.report.runs:
            read_sweeps(self.report.runs)

    def run(self, folder: Path) -> bool:
        """Say whether all went up. It stops at the first failure, since the rest would each wait as long."""
        if self.report.runs:
            # Read one by one, so that each job keeps the name and the run that its own sweep gave it.
            jobs = [job for root in self.report.runs for job in read_sweeps([root]).finished]
            sweep = read_sweeps(self.report.runs)
            if not all(log_job(self.logger, job, folder) for job in jobs):
                return False
            if not log_sweep(self.logger, sweep, save_figures(sweep, folder), folder):
                return False
            print(f"Uploaded {len(jobs)} job(s) and their summary.")
        if url := save_workspace(self.logger):
            print(f"Dashboard: {url}")
        return url is not None
