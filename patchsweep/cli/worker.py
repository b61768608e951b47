"""What a launcher runs, perhaps on another machine: one job of the plan, or one part of it."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.types import RunMode
from omegaconf import OmegaConf

from patchsweep.commands import checked_job
from patchsweep.commands.job import Status, clear_results, run_job
from patchsweep.commands.parts import join_parts
from patchsweep.commands.settings import Settings
from patchsweep.errors import InputError
from patchsweep.report.sweep import read_job
from patchsweep.report.tracking import LoggerSettings, log_job
from patchsweep.runtime import layout
from patchsweep.runtime.devices import use_threads, with_smaller_batches_if_needed
from patchsweep.runtime.files import read_json
from patchsweep.runtime.progress import escape_unprintable
from patchsweep.runtime.quiet import quieten_libraries

log = logging.getLogger(__name__)


def run_planned(runtime: HydraConf) -> None:
    """Run a job with the plan's settings, so that one that starts late does not see later edits to conf/."""
    quieten_libraries()
    escape_unprintable()
    swept = runtime.mode == RunMode.MULTIRUN
    root, position = (Path(runtime.sweep.dir), runtime.job.num) if swept else (Path(runtime.runtime.output_dir), 0)
    if not (root / layout.PLAN).is_file():
        raise InputError(f"A job's node does not see {root}. Set hydra.sweep.dir to a shared file system.")
    plan = read_json(root / layout.PLAN)
    number, part = divmod(position, plan["most_parts"])
    planned = plan["jobs"][number] if number < len(plan["jobs"]) else None
    if swept and os.environ[layout.SWEEP_VARIABLE] != plan["id"]:
        return  # It was left in a queue, and a later sweep has taken the folder.
    given: Any = OmegaConf.to_container(runtime.overrides.task, resolve=False)
    if planned is None or (swept and given[: len(planned["arguments"])] != planned["arguments"]):
        raise InputError("The sweeper made other jobs than were planned. Use Hydra's basic sweeper.")
    if part >= max(1, len(planned["parts"])):
        return
    if swept:
        _announce(plan, number, part)

    def work(folder: Path) -> None:
        if threads := planned["settings"]["trainer"]["threads"] or plan["threads"]:
            use_threads(threads)
        trainer = Settings.parse(planned["settings"]).trainer
        trainer.check_hardware()
        log.info("%s", trainer.describe_device())

        def attempt() -> None:
            job: Any = checked_job(planned["settings"])
            job.run(folder, *planned["parts"][part : part + 1])

        with_smaller_batches_if_needed(attempt)

    # Users' paths are relative to where they typed the command.
    with chdir(runtime.runtime.cwd):
        if planned["parts"]:
            run_job(work, _part_statuses(root, plan, number)[part], plan["most_deaths"])
            join_if_complete(root, plan, number)
        else:
            _run_and_log(work, root, plan, number)


def join_if_complete(root: Path, plan: dict[str, Any], number: int) -> None:
    """Join a job's parts if this is the last to finish, which works even if the launching process is gone."""
    parts = _part_statuses(root, plan, number)
    folders = [status.path.parent for status in parts]
    is_complete = parts and all(status.is_finished for status in parts)
    if is_complete and _run_and_log(partial(join_parts, folders), root, plan, number):
        for folder in folders:
            clear_results(folder)


def _part_statuses(root: Path, plan: dict[str, Any], number: int) -> list[Status]:
    first, count = number * plan["most_parts"], len(plan["jobs"][number]["parts"])
    folders = (root / layout.PARTS / plan["id"] / str(position) for position in range(first, first + count))
    return [Status(folder / layout.PART_STATUS, root, plan["id"], number) for folder in folders]


def _run_and_log(work: Callable[[Path], None], root: Path, plan: dict[str, Any], number: int) -> bool:
    folder = root / plan["jobs"][number]["folder"]
    if has_finished := run_job(work, Status(folder / layout.STATUS, root, plan["id"], number), plan["most_deaths"]):
        log_job(LoggerSettings.parse(plan["jobs"][number]["settings"]["logger"]), read_job(plan, number, folder))
    return has_finished


def _announce(plan: dict[str, Any], number: int, part: int) -> None:
    planned, count = plan["jobs"][number], len(plan["jobs"])
    place = f"{number + 1} of {count}"
    if planned["parts"]:
        place += f", part {part + 1} of {len(planned['parts'])}"
    if number and not plan["parallel"]:
        seconds = (time.time() - plan["started"]) / number * (count - number)
        place += f", about {timedelta(seconds=round(seconds))} left in the sweep"
    values = " ".join(f"{key}={planned['overrides'][key]}" for key in plan["swept"])
    print(f"\nJob {number} ({place}): {values}", file=sys.stderr)
