"""Refusing a command before any of its jobs starts."""

import json
import pkgutil
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from patchsweep import layout
from patchsweep.cli.launchers import Launcher
from patchsweep.errors import InputError
from patchsweep.tasks import JOBS, READERS, checked_job


def check_overrides(overrides: list[Override]) -> None:
    """Refuse what Hydra would accept, and then not do as typed."""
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


def check_inputs_are_safe(jobs: list[dict[str, Any]], folder: Path) -> None:
    for settings in (job["settings"] for job in jobs):
        # A fine-tuned victim is replaced only by another, whereas every job clears patches and detectors.
        replaced = [layout.DETECTOR, *([layout.VICTIM] if settings["task"] == "finetune" else [])]
        for group, key in [("attack", "path"), ("defense", "path"), ("victim", "checkpoint")]:
            path = Path(str(settings[group].get(key))).expanduser().resolve()
            if (layout.PATCH_FILE.fullmatch(path.name) or path.name in replaced) and path.is_relative_to(
                folder.resolve()
            ):
                raise InputError(f"The run would replace its own input {path}. Set hydra.run.dir to another folder.")
        for group, key in [("data", "root"), ("data", "test_root"), ("attack", "root")]:
            if (root := settings[group].get(key)) and Path(str(root)).expanduser().resolve() == folder.resolve():
                raise InputError(f"The run would write among the images of {group}.{key}. Set hydra.run.dir elsewhere.")


def check_folder_is_free(task: str, folder: Path, key: str) -> None:
    """A run replaces one of its own kind. Over another task's, it would delete some files and leave others stale."""
    earlier = own = "evaluate" if task == "report" else task
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / layout.PLAN).read_bytes())["jobs"][0]["settings"]["task"]
    if earlier != own:
        raise InputError(f"{folder} holds the results of task={earlier}. Set {key} to another folder.")


def check_launch(jobs: list[dict[str, Any]], launcher: Launcher, arguments: list[str], *, is_sweep: bool) -> None:
    """`arguments` are the command's overrides."""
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


def checked_parts(jobs: list[dict[str, Any]], launcher: Launcher) -> list[list[list[int]]]:
    """Check every job, and return the targets of each of its parts; a job that runs whole has none."""
    tasks = {str(job["settings"]["task"]) for job in jobs}
    if unknown := tasks - {*JOBS, *READERS}:
        raise InputError(f"There is no task={unknown.pop()}. Choose from {', '.join([*JOBS, *READERS])}.")
    if len(tasks) > 1:
        raise InputError("task cannot be swept. Run each task as a command of its own.")
    if (task := tasks.pop()) in READERS:
        if len(jobs) > 1:
            raise InputError(f"task={task} cannot be swept. Give several folders as report.runs=[first,second].")
        pkgutil.resolve_name(READERS[task]).of(jobs[0]["settings"]).check()
        return [[]]
    # Imported here so that --help and a misspelt key do not wait for PyTorch.
    from patchsweep.quiet import quieten_libraries
    from patchsweep.tasks.evaluate import Evaluation
    from patchsweep.tasks.settings import Settings, check_jobs_differ

    quieten_libraries()
    parsed = [Settings.parse(job["settings"]) for job in jobs]
    check_jobs_differ(parsed)
    for settings in [] if launcher.is_remote else parsed:
        settings.trainer.check_hardware()
    checked = (checked_job(job["settings"]) for job in jobs)
    return [job.parts(launcher.is_parallel) if isinstance(job, Evaluation) else [] for job in checked]
