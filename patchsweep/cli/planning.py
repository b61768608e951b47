"""Planning every job of a sweep before the first one starts."""

import logging
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from patchsweep.cli import checks
from patchsweep.cli.folders import RunFolder
from patchsweep.cli.launchers import Launcher, launcher_for
from patchsweep.cli.messages import explain
from patchsweep.commands import READERS
from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.progress import progress_bar

log = logging.getLogger(__name__)
BAD_INPUT = (InputError, HydraException, OmegaConfBaseException)
SECONDS_BETWEEN_COUNTS = 10
MANY_JOBS = 30


@dataclass(frozen=True)
class Plan:
    folder: Path
    written: dict[str, Any]
    launcher: Launcher
    _stopped: threading.Event = field(default_factory=threading.Event)

    @property
    def config(self) -> dict[str, Any]:
        """The settings of the first job."""
        return self.written["jobs"][0]["settings"]

    def count_finished(self) -> None:
        """Report the jobs that finish until `stop` is called, since Hydra's launchers say nothing as they wait."""
        from patchsweep.report.sweep import read_sweeps

        known = 0
        while not self._stopped.wait(SECONDS_BETWEEN_COUNTS):
            with suppress(InputError, OSError):
                sweep = read_sweeps([self.folder], self.config["task"])
                if len(sweep.finished) > known:
                    print(f"{(known := len(sweep.finished))} of {len(sweep.jobs)} jobs have finished.", file=sys.stderr)

    def stop(self, *, interrupted: bool) -> None:
        try:
            self.launcher.stop(interrupted=interrupted)
        finally:
            self._stopped.set()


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
            with flag_override(config.hydra, "readonly", False):
                Planner.accepted = _planned(config.hydra, mode, preset)
        except BAD_INPUT as error:
            refuse(error)
        except OSError as error:
            refuse(InputError(f"The sweep cannot start: {error}."))
        except Exception:
            log.exception("The jobs could not be checked")
            sys.exit(1)
        if Planner.accepted.launcher.is_parallel:
            threading.Thread(target=Planner.accepted.count_finished, daemon=True).start()


def _planned(hydra: DictConfig, mode: str, preset: list[str]) -> Plan:
    folder, launcher, is_sweep = Path(hydra[mode].dir).absolute(), launcher_for(hydra.launcher), mode == "sweep"
    overrides: Any = OmegaConf.to_container(hydra.overrides, resolve=False)
    jobs, swept = _expand([*preset, *overrides["task"]], overrides["hydra"], hydra.job.config_name, is_sweep=is_sweep)
    typed = [*overrides["task"], *(one for one in overrides["hydra"] if not one.startswith("hydra.mode="))]
    checks.check_launch(jobs, launcher, typed, is_sweep=is_sweep)
    checks.check_task(jobs)
    checks.check_search_path(hydra.searchpath)
    if jobs[0]["settings"]["task"] in READERS:
        hydra.output_subdir = None  # In a run's folder, that holds the run's own settings.
    run_folder = RunFolder(folder, jobs, is_sweep, hydra.output_subdir, f"hydra.{mode}.dir")
    run_folder.check()
    for job, parts in zip(jobs, checks.checked_parts(jobs, launcher), strict=True):
        job["parts"] = parts if is_sweep else []

    sweep, most_parts = uuid.uuid4().hex, max(1, *(len(job["parts"]) for job in jobs))
    threads = launcher.start(sweep, [job["settings"]["trainer"] for job in jobs for _ in job["parts"] or [None]])
    running = {"most_parts": most_parts, "most_deaths": launcher.most_deaths, "parallel": launcher.is_parallel}
    written = {"id": sweep, "started": time.time(), "swept": swept, "threads": threads, **running, "jobs": jobs}
    run_folder.take(written)
    if is_sweep:
        _direct_jobs(hydra, folder, sweep, most_parts)
    if len(jobs) >= MANY_JOBS:
        print(f"All {len(jobs)} jobs are checked. Hydra now composes each once more.", file=sys.stderr)
    return Plan(folder, written, launcher)


def _direct_jobs(hydra: DictConfig, folder: Path, sweep: str, most_parts: int) -> None:
    """Add the overrides by which each of Hydra's jobs finds its place in the plan, from any working folder."""
    hydra.sweep.dir = str(folder)
    quoted = QuotedString(str(folder), Quote.single).with_quotes()
    hydra.overrides.hydra.extend(
        [f"hydra.sweep.dir={quoted}", f"++hydra.job.env_set.{layout.SWEEP_VARIABLE}='{sweep}'"]
    )
    if most_parts > 1:
        hydra.overrides.task.append(f"+part=range({most_parts})")
        hydra.overrides.hydra.append(f"hydra.sweep.subdir={layout.PARTS}/{sweep}/${{hydra.job.num}}")


def _expand(
    arguments: list[str], of_hydra: list[str], config_name: str, *, is_sweep: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the jobs in the order in which Hydra's sweeper numbers them, and the keys that vary."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = parser.parse_overrides(arguments)
    checks.check_overrides(overrides)
    jobs: list[dict[str, Any]] = []
    [listed, *_] = BasicSweeper.split_arguments(overrides, None)
    with progress_bar("Planning jobs", len(listed), "job", delay=2) as bar:
        for number, job in enumerate(listed):
            config = compose(config_name, [*of_hydra, *job], return_hydra_config=True)
            choices = {group: name for group, name in config.hydra.runtime.choices.items() if "hydra" not in group}
            typed = {override.key_or_group: _typed(override) for override in parser.parse_overrides(job)}
            settings = plain(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
            config.hydra.job.num = config.hydra.job.id = number
            folder = str(config.hydra.sweep.subdir) if is_sweep else ""
            jobs.append(
                {"arguments": job, "overrides": typed, "choices": choices, "settings": settings, "folder": folder}
            )
            bar.update()
    if not jobs:
        raise InputError("The sweep has no jobs, because one of its ranges is empty. Check the range's ends.")
    last = {override.key_or_group: override for override in overrides}
    return jobs, [key for key, override in last.items() if override.is_sweep_override()]


def _typed(override: Override) -> str:
    value = override.value()
    return value if isinstance(value, str) else override.get_value_element_as_str()
