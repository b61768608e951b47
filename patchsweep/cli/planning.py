"""Checking every job of a sweep before the first one starts."""

import json
import logging
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from patchsweep import layout
from patchsweep.cli.messages import explain
from patchsweep.errors import InputError
from patchsweep.files import make_folder, write_json
from patchsweep.tasks import JOBS, checked_job

log = logging.getLogger(__name__)
BAD_INPUT = (InputError, HydraException, OmegaConfBaseException)


@dataclass(frozen=True)
class Plan:
    folder: Path
    config: dict[str, Any]  # The first job's.


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def refuse(error: Exception) -> NoReturn:
    print(f"Error: {error if isinstance(error, InputError) else explain(error)}", file=sys.stderr)
    sys.exit(2)


class Planner(Callback):
    """Runs in the launching process. Hydra lets a callback's exceptions pass as warnings, so it exits instead."""

    accepted: ClassVar[Plan | None] = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._plan(config, "run", [])

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._plan(config, "sweep", [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()])

    def _plan(self, config: DictConfig, mode: str, preset: list[str]) -> None:
        try:
            folder = Path(config.hydra[mode].dir).absolute()
            jobs, swept = _expand([*preset, *config.hydra.overrides.task], config.hydra.job.config_name)
            _check_inputs_are_safe(jobs, folder)
            _check_folder_is_free(jobs[0]["settings"]["task"], folder, f"hydra.{mode}.dir")
            _check(jobs)
            make_folder(folder, f"hydra.{mode}.dir")
            if jobs[0]["settings"]["task"] != "report":
                write_json(
                    folder / layout.PLAN, {"id": uuid.uuid4().hex, "started": time.time(), "swept": swept, "jobs": jobs}
                )
        except BAD_INPUT as error:
            refuse(error)
        except Exception:
            log.exception("The jobs could not be checked")
            sys.exit(1)
        Planner.accepted = Plan(folder, jobs[0]["settings"])


def _expand(arguments: list[str], config_name: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The jobs in the order in which Hydra's sweeper numbers them, and the keys that vary."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = parser.parse_overrides(arguments)
    _check_overrides(overrides)
    jobs = []
    for job in BasicSweeper.split_arguments(overrides, None)[0]:
        config = compose(config_name, job, return_hydra_config=True)
        choices = {group: name for group, name in config.hydra.runtime.choices.items() if "hydra" not in group}
        typed = {override.key_or_group: _typed(override) for override in parser.parse_overrides(job)}
        settings = plain(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
        jobs.append({"overrides": typed, "choices": choices, "settings": settings})
    if not jobs:
        raise InputError("The sweep has no jobs, because one of its ranges is empty. Check the range's ends.")
    last = {override.key_or_group: override for override in overrides}
    return jobs, [key for key, override in last.items() if override.is_sweep_override()]


def _check_overrides(overrides: list[Override]) -> None:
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


def _check_inputs_are_safe(jobs: list[dict[str, Any]], folder: Path) -> None:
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


def _check_folder_is_free(task: str, folder: Path, key: str) -> None:
    """A run replaces one of its own kind. Over another task's, it would delete some files and leave others stale."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / layout.PLAN).read_bytes())["jobs"][0]["settings"]["task"]
        if earlier == ("evaluate" if task == "report" else task):
            return
        refuse(InputError(f"{folder} holds the results of task={earlier}. Set {key} to another folder."))


def _typed(override: Override) -> str:
    value = override.value()
    return value if isinstance(value, str) else override.get_value_element_as_str()


def _check(jobs: list[dict[str, Any]]) -> None:
    tasks = {str(job["settings"]["task"]) for job in jobs}
    if unknown := tasks - {*JOBS, "report"}:
        raise InputError(f"There is no task={unknown.pop()}. Choose from {', '.join(JOBS)}, report.")
    if len(tasks) > 1:
        raise InputError("task cannot be swept. Run each task as a command of its own.")
    if "report" in tasks:
        if len(jobs) > 1:
            raise InputError("task=report cannot be swept. Give several folders as report.runs=[first,second].")
        from patchsweep.tasks.report import ReportTask

        ReportTask.of(jobs[0]["settings"]).read()
        return
    # Imported here so that --help and a misspelt key do not wait for PyTorch.
    from patchsweep.cli.quiet import quieten_libraries
    from patchsweep.tasks.settings import Settings, check_jobs_differ

    quieten_libraries()
    check_jobs_differ([Settings.parse(job["settings"]) for job in jobs])
    for job in jobs:
        checked_job(job["settings"])
