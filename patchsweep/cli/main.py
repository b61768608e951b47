"""The entry point: plan, run the jobs, and always end with the report and an honest exit code."""

import gc
import logging
import os
import signal
import sys
from argparse import Action, ArgumentParser
from importlib.metadata import version

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from patchsweep.cli.arguments import OVERRIDE, for_hydra
from patchsweep.cli.checks import check_job_count
from patchsweep.cli.launchers import mend_submitit
from patchsweep.cli.planning import BAD_INPUT, Plan, Planner, refuse
from patchsweep.cli.user_configs import with_user_configs
from patchsweep.commands import JOBS
from patchsweep.errors import first_line
from patchsweep.runtime.progress import escape_unprintable

EXIT_FAILED_JOB, EXIT_INTERRUPTED = 1, 130
GOES_ON = "The same command goes on from the store and its checkpoints."


@hydra.main(config_path="pkg://patchsweep.conf", config_name="config", version_base="1.3")
def launch(config: DictConfig) -> None:
    """Run one job. A launcher may call this in another process."""
    mend_submitit()  # A Slurm job pickles its result, and itself when it is pre-empted.
    if config.task in JOBS:
        from patchsweep.cli.worker import run_planned

        run_planned(HydraConfig.get())


def main() -> None:
    escape_unprintable()
    if "--version" in sys.argv[1:]:
        print(f"patchsweep {version('patchsweep')}")
        return
    # Makes Hydra raise its errors instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    logging.raiseExceptions = False  # On a full disk, every message would come with a traceback.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # The default collects so often during PyTorch's import that it costs seconds.
    ArgumentParser._check_help = _help_as_text  # type: ignore[attr-defined]
    Planner.accepted = None
    try:
        sys.argv[1:] = for_hydra(with_user_configs(sys.argv[1:]))
        # Hydra lists a range's values even before it calls the planner.
        check_job_count(OverridesParser.create().parse_overrides([*filter(OVERRIDE.fullmatch, sys.argv[1:])]))
        is_complete = _run()
    except BAD_INPUT as error:
        refuse(error)
    except KeyboardInterrupt:
        print(f"Interrupted. {GOES_ON}", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    except OSError as error:
        print(f"Error: {first_line(error)}. Make room, or put that right. {GOES_ON}", file=sys.stderr)
        sys.exit(EXIT_FAILED_JOB)
    if not is_complete:
        sys.exit(EXIT_FAILED_JOB)


def _help_as_text(_parser: ArgumentParser, action: Action) -> None:
    """Hydra 1.3 gives one of its flags a lazy object for its help, which argparse refuses."""
    action.help = action.help and str(action.help)


def _run() -> bool:
    stopped: BaseException | None = None
    try:
        launch()
    except BaseException as error:
        if Planner.accepted is None:
            raise
        stopped = error
    if (plan := Planner.accepted) is None:
        return True
    is_interrupted = isinstance(stopped, KeyboardInterrupt | SystemExit)  # Lightning turns the first into the second.
    plan.stop(interrupted=is_interrupted)
    is_complete = _finish(plan)
    if is_interrupted:
        raise KeyboardInterrupt
    if stopped and (isinstance(stopped, BAD_INPUT) or not plan.launcher.is_parallel):
        raise stopped
    if stopped:
        print(f"The launcher says: {str(stopped).strip()[-2000:]}\n{GOES_ON}", file=sys.stderr)
    return is_complete


def _finish(plan: Plan) -> bool:
    """Write the report, and say whether this command did all its work."""
    from patchsweep.commands.dashboard import DashboardTask
    from patchsweep.commands.report import ReportTask, publish
    from patchsweep.report.sweep import read_sweeps

    if (name := plan.config["task"]) == "dashboard":
        return DashboardTask.of(plan.config).run()
    task = ReportTask.of(plan.config)
    if name == "report":
        publish(task.read(), plan.folder, task.logger)
        return True
    from patchsweep.cli.worker import join_if_complete  # Imports Lightning, which the two above do not wait for.

    # On a network file system, two parts that end together may each see the other still running.
    for number in range(len(plan.written["jobs"])):
        join_if_complete(plan.folder, plan.written, number)
    sweep = read_sweeps([plan.folder], name)
    if name == "evaluate":  # Other jobs have printed their own results.
        publish(sweep, plan.folder, task.logger)
    return not sweep.unfinished
