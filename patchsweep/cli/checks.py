"""Refusing a command before any of its jobs starts."""

import math
import pkgutil
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from patchsweep.cli.launchers import Launcher
from patchsweep.cli.user_configs import SHIPPED
from patchsweep.commands import JOBS, READERS, checked_job
from patchsweep.errors import InputError
from patchsweep.runtime.progress import progress_bar

if TYPE_CHECKING:
    from patchsweep.commands.settings import Settings

# Hydra composes every job before the first one starts, at about a tenth of a second each.
MOST_JOBS = 2000


def check_job_count(overrides: list[Override]) -> None:
    """Refuse too large a sweep. The values are counted without listing them, since a range may be huge."""
    counts = {}
    for override in overrides:
        value = override.value()
        if isinstance(value, RangeSweep):
            if not value.step:
                raise InputError(f"{override.input_line} has a step of 0. Give another.")
            steps = ((value.stop or 0) - (value.start or 0)) / value.step
            counts[override.key_or_group] = max(1, math.ceil(steps) if math.isfinite(steps) else MOST_JOBS + 1)
        else:
            counts[override.key_or_group] = len(value.list) if isinstance(value, ChoiceSweep) else 1
    if (count := math.prod(counts.values())) > MOST_JOBS:
        raise InputError(
            f"The sweep has {count:,} jobs, over the limit of {MOST_JOBS:,}. Run it as several sweeps, and join them "
            "with task=report. Lists such as target.classes=[...] and test.rotation=[...] stay within one job."
        )


def check_overrides(overrides: list[Override]) -> None:
    """Refuse what Hydra would accept, and then not do as typed."""
    check_job_count(overrides)
    typed = {override.key_or_group: override for override in overrides}
    if any(getattr(override.value(), "shuffle", False) for override in overrides):
        raise InputError("shuffle() is not supported, since jobs are numbered in the order of their values. Drop it.")
    if "experiment" not in typed:
        return
    if typed["experiment"].is_sweep_override():
        raise InputError("Each experiment is a sweep of its own. Run them one by one, and join them with task=report.")
    if "transform" in typed:
        raise InputError("An experiment sets its own ranges. Change single keys, as in transform.rotation_max=90.")
    if "attack" in typed and typed["attack"].value() == "file":
        raise InputError("An experiment trains its patches. For a given patch, pick a grid such as test=rotation.")


def check_launch(jobs: list[dict[str, Any]], launcher: Launcher, arguments: list[str], *, is_sweep: bool) -> None:
    """Refuse a launcher that does not suit the command, whose overrides are `arguments`."""
    if launcher.is_parallel and jobs[0]["settings"]["task"] in READERS:
        raise InputError(f"task={jobs[0]['settings']['task']} runs no jobs. Leave out hydra/launcher.")
    if launcher.is_parallel and not is_sweep:
        raise InputError("Hydra uses a launcher only in a sweep, and would run this job here. Add -m.")
    if is_sweep and any(str(job["settings"]["trainer"]["devices"]) != "1" for job in jobs):
        kept = [one for one in arguments if not one.lstrip("+").startswith(("trainer.devices=", "trainer.strategy="))]
        command = shlex.join(["patchsweep", "-m", *kept, *([] if launcher.is_parallel else ["hydra/launcher=ray"])])
        raise InputError(
            f"trainer.devices above 1 is DDP, for a single job. A sweep gives each job one GPU:\n{command}"
        )


def check_search_path(places: Iterable[str]) -> None:
    """Refuse a file on Hydra's search path that would silently lose to a shipped one of its name."""
    for folder in (Path(place.removeprefix("file://")) for place in places):
        if lost := [path for path in folder.glob("*/*.yaml") if (SHIPPED / path.relative_to(folder)).is_file()]:
            raise InputError(f"Through hydra.searchpath, {lost[0]} would be ignored. Use --config-dir {folder}.")


def check_task(jobs: list[dict[str, Any]]) -> None:
    for settings in (job["settings"] for job in jobs):
        if flat := [
            key for key in ("data", "attack", "defense", "victim", "report") if not isinstance(settings.get(key), dict)
        ]:
            raise InputError(
                f"{flat[0]} is a group of settings. Choose its option as {flat[0]}=... on the command line."
            )
    tasks = {str(job["settings"]["task"]) for job in jobs}
    if unknown := tasks - {*JOBS, *READERS}:
        raise InputError(f"There is no task={unknown.pop()}. Choose from {', '.join([*JOBS, *READERS])}.")
    if len(tasks) > 1:
        raise InputError("task cannot be swept. Run each task as a command of its own.")
    if (task := tasks.pop()) in READERS and len(jobs) > 1:
        raise InputError(f"task={task} cannot be swept. Give several folders as report.runs=[first,second].")


def checked_parts(jobs: list[dict[str, Any]], launcher: Launcher) -> list[list[list[int]]]:
    """Check every job, and return the targets of each of its parts; a job that runs whole has none."""
    if (task := jobs[0]["settings"]["task"]) in READERS:
        pkgutil.resolve_name(READERS[task]).of(jobs[0]["settings"]).check()
        return [[]]
    # Imported here so that --help and a misspelt key do not wait for PyTorch.
    from patchsweep.commands.evaluate import parts_of
    from patchsweep.commands.settings import Settings, check_each, check_jobs_differ
    from patchsweep.evaluation.job import Evaluation
    from patchsweep.runtime.quiet import quieten_libraries

    quieten_libraries()
    parsed = [Settings.parse(job["settings"]) for job in jobs]
    check_jobs_differ(parsed)
    _test_alike(jobs, parsed)
    for job, settings in zip(jobs, parsed, strict=True):
        if settings.scenario.name is None:  # The report compares jobs by the scenario that they ran.
            job["settings"]["scenario"]["name"] = job["choices"]["scenario"] = settings.threat.scenario
    for settings in [] if launcher.is_parallel else parsed:
        settings.trainer.check_hardware()
    # This process would keep its share of a GPU for as long as the jobs run.
    on_cpu = {"accelerator": "cpu"} if launcher.is_parallel else {}
    configs = (job["settings"] | {"trainer": job["settings"]["trainer"] | on_cpu} for job in jobs)
    parts = []
    with progress_bar("Checking jobs", len(jobs), "job", delay=2, show=len(jobs) > 1) as bar:
        for checked, settings in zip(check_each(configs, checked_job), parsed, strict=True):
            is_divisible = isinstance(checked, Evaluation)
            parts.append(parts_of(checked, settings.targets_per_job, launcher.is_parallel) if is_divisible else [])  # type: ignore[arg-type]
            bar.update()
    return parts


def _test_alike(jobs: list[dict[str, Any]], parsed: list[Settings]) -> None:
    """Fill each job's unset `test.base`, or the rows of a grid would each be tested on their own training ranges."""
    from patchsweep.evaluation.grid import shared_base

    # A scale on boxes and a scale on images are different things.
    comparable = defaultdict(list)
    for job, settings in zip(jobs, parsed, strict=True):
        comparable[settings.victim.task].append((job["settings"]["test"]["base"], settings.threat.support))
    for members in comparable.values():
        shared = shared_base([support for _, support in members])
        for base, _ in members:
            base |= {key: value for key, value in shared.items() if base[key] is None}
