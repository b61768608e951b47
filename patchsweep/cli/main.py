"""The entry point: plan, run the jobs, and always end with the report and an honest exit code."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from patchsweep import layout
from patchsweep.cli.arguments import for_hydra
from patchsweep.cli.planning import BAD_INPUT, Plan, Planner, plain, refuse
from patchsweep.files import read_json
from patchsweep.tasks import checked_job
from patchsweep.tasks.job import run_job

EXIT_FAILED_JOB, EXIT_INTERRUPTED = 1, 130


@hydra.main(config_path="pkg://patchsweep.conf", config_name="config", version_base="1.3")
def launch(config: DictConfig) -> None:
    """One job. A launcher may call this in another process."""
    if config.task == "report":
        return
    from patchsweep.cli.quiet import quieten_libraries
    from patchsweep.report.sweep import read_job
    from patchsweep.report.tracking import LoggerSettings, log_job

    quieten_libraries()
    runtime = HydraConfig.get()
    swept = runtime.mode == RunMode.MULTIRUN
    root, number = (Path(runtime.sweep.dir), runtime.job.num) if swept else (Path(runtime.run.dir), 0)
    plan, folder, settings = read_json(root / layout.PLAN), Path(runtime.runtime.output_dir), plain(config)
    if swept:
        values = " ".join(f"{key}={plan['jobs'][number]['overrides'][key]}" for key in plan["swept"])
        print(
            f"\nJob {number} ({number + 1} of {len(plan['jobs'])}{_time_left(plan, number)}): {values}", file=sys.stderr
        )

    def work() -> None:
        # The report labels a job from the plan.
        if settings != plan["jobs"][number]["settings"]:
            raise RuntimeError("The sweeper gave this job other settings than were planned for it.")
        checked_job(settings).run(folder)

    run_job(work, folder, plan["id"], number)
    log_job(LoggerSettings.parse(settings["logger"]), read_job(plan, number, folder))


def _time_left(plan: dict[str, Any], done: int) -> str:
    if done == 0:
        return ""
    seconds = (time.time() - plan["started"]) / done * (len(plan["jobs"]) - done)
    return f", about {timedelta(seconds=round(seconds))} left in the sweep"


def main() -> None:
    sys.argv[1:] = for_hydra(sys.argv[1:])
    # Makes Hydra raise its errors instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    Planner.accepted = None
    try:
        try:
            launch()
        finally:
            all_finished = Planner.accepted is None or _finish(Planner.accepted)
    except BAD_INPUT as error:
        refuse(error)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the store and its checkpoints.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    if not all_finished:
        sys.exit(EXIT_FAILED_JOB)


def _finish(plan: Plan) -> bool:
    """Write the report, and say whether this command did all its work."""
    from patchsweep.report.sweep import read_sweeps
    from patchsweep.tasks.report import ReportTask, publish

    if plan.config["task"] not in ("evaluate", "report"):  # Those jobs have printed their own results.
        return not read_sweeps([plan.folder], plan.config["task"]).unfinished
    task, only_reporting = ReportTask.of(plan.config), plan.config["task"] == "report"
    sweep = task.read() if only_reporting else read_sweeps([plan.folder])
    publish(sweep, plan.folder, task.logger)
    return only_reporting or not sweep.unfinished
