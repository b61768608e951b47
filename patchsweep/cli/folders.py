"""Taking a folder for a run: refusing one that holds the user's files or another run, and clearing our own."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from patchsweep.commands import JOBS
from patchsweep.errors import InputError, some_of
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import make_folder, read_json, write_json

HYDRA_CONFIGS = ("config.yaml", "hydra.yaml", "overrides.yaml")
HYDRA_SWEEP, HYDRA_LOG = "multirun.yaml", "patchsweep.log"
INPUT_FILES = [("attack", "path"), ("defense", "path"), ("victim", "checkpoint")]
INPUT_FOLDERS = [("data", "root"), ("data", "test_root"), ("attack", "root")]


@dataclass(frozen=True)
class RunFolder:
    root: Path
    jobs: list[dict[str, Any]]
    is_sweep: bool
    hydra_subfolder: str | None
    key: str  # The setting that names the folder, for messages.

    @property
    def _task(self) -> str:
        return self.jobs[0]["settings"]["task"]

    @cached_property
    def _folders(self) -> dict[Path, dict[str, Any]]:
        return {self.root / job["folder"]: job["settings"] for job in self.jobs}

    @cached_property
    def _earlier(self) -> dict[str, Any] | None:
        """Return the plan of the run that the folder already holds."""
        return read_json(path) if layout.is_our_json(path := self.root / layout.PLAN) else None

    @cached_property
    def _replaced(self) -> dict[Path, list[str]]:
        """Return our files that this run replaces, by folder. A report replaces only a report."""
        if self._task == "dashboard":
            return {}
        if self._task == "report":
            return {self.root: manifest.own_files(self.root, layout.REPORT_FILE.fullmatch)}
        earlier = [self.root / job.get("folder", "") for job in (self._earlier or {}).get("jobs", [])]
        inside = [folder for folder in earlier if folder.resolve().is_relative_to(self.root.resolve())]
        return {folder: manifest.own_files(folder) for folder in [*inside, *self._folders, self.root]}

    def check(self) -> None:
        if len(self._folders) < len(self.jobs):
            raise InputError("Two jobs would share a folder. Make hydra.sweep.subdir differ for every job.")
        self._check_holds_no_other_run()
        self._check_inputs()
        if foreign := [path for folder in {self.root, *self._folders} for path in self._foreign_files(folder)]:
            raise InputError(
                f"{self.root} holds {some_of(sorted(os.path.relpath(path, self.root) for path in foreign))}, which "
                "patchsweep has no record of writing, or which changed since. A run writes files of those names: "
                f"set {self.key} to another folder, or move them away."
            )

    def take(self, plan: dict[str, Any]) -> None:
        """Clear the earlier run first, so that nothing of it passes for this one's, even after a kill."""
        make_folder(self.root, self.key)
        for folder, names in self._replaced.items():
            manifest.remove(folder, names)
            if self._task in JOBS:
                (folder / layout.MANIFEST).unlink(missing_ok=True)
            if folder != self.root and folder not in self._folders:
                _remove_if_empty(folder)
        if self._task in JOBS:
            if self._earlier and re.fullmatch(r"[0-9a-f]{32}", self._earlier["id"]):
                shutil.rmtree(self.root / layout.PARTS / self._earlier["id"], ignore_errors=True)
            with manifest.publishing(self.root) as draft:
                write_json(draft / layout.PLAN, plan)
        manifest.reserve(self.root, [HYDRA_SWEEP] * self.is_sweep)
        for folder in self._folders:
            make_folder(folder, self.key)
            manifest.reserve(folder, [*self._hydra_configs, HYDRA_LOG])

    @property
    def _hydra_configs(self) -> list[str]:
        return [f"{self.hydra_subfolder}/{name}" for name in HYDRA_CONFIGS] if self.hydra_subfolder else []

    def _check_holds_no_other_run(self) -> None:
        advice = f"Set {self.key} to another folder."
        if self._earlier is None and layout.is_our_json(self.root / layout.STATUS):
            raise InputError(f"{self.root} is a job of another sweep. {advice}")
        if nested := [f for f in self._folders if f != self.root and layout.is_our_json(f / layout.PLAN)]:
            raise InputError(f"{nested[0]} holds another run, where this sweep would put a job. {advice}")
        if self._earlier is None:
            return
        earlier = self._earlier["jobs"][0]["settings"]["task"]
        if earlier != ("evaluate" if self._task == "report" else self._task):
            raise InputError(f"{self.root} holds the results of task={earlier}. {advice}")
        runs = self.jobs[0]["settings"]["report"]["runs"]
        read = {_resolved(run) for run in (runs if isinstance(runs, list) else [runs])}
        if self._task == "report" and read != {self.root.resolve()}:
            raise InputError(f"{self.root} holds a run, whose records would not match this report. {advice}")

    def _check_inputs(self) -> None:
        replaced = {(folder / name).resolve() for folder, names in self._replaced.items() for name in names}
        written = {folder.resolve() for folder in (self.root, *self._folders)}
        emptied = written | {path.parent for path in replaced}
        for settings in self._folders.values():
            for group, key in INPUT_FILES:
                path = _resolved(settings[group].get(key))
                if path in replaced or (path.parent in written and self._is_job_file(path.name, settings)):
                    raise InputError(f"The run would replace its own input {path}. Set {self.key} to another folder.")
            for group, key in INPUT_FOLDERS:
                if (root := settings[group].get(key)) and _resolved(root) in emptied:
                    raise InputError(
                        f"The run would write among the images of {group}.{key}. Set {self.key} elsewhere."
                    )

    def _is_job_file(self, name: str, settings: dict[str, Any]) -> bool:
        if name == layout.patch_file(None):  # Users give their own patches this name, so it clashes only if it must.
            is_per_image = settings["attack"]["name"] in ("per_image", "worst_case", "black_box")
            return self._task == "evaluate" and (is_per_image or settings["target"].get("untargeted", False))
        return self._task in JOBS and re.sub(r"\d+", "0", name) in {layout.STATUS, *layout.JOB_FILES[self._task]}

    def _is_written(self, folder: Path, name: str) -> bool:
        """Say whether this run may write a file of this name there."""
        if folder in self._folders and (name in self._hydra_configs or self._is_job_file(name, self._folders[folder])):
            return True
        is_report = self._task in ("evaluate", "report") and layout.REPORT_FILE.fullmatch(name) is not None
        beside = [layout.PLAN] * (self._task in JOBS) + [HYDRA_SWEEP] * self.is_sweep
        return folder == self.root and (is_report or name in beside)

    def _foreign_files(self, folder: Path) -> list[Path]:
        subfolders = [layout.EXAMPLES, layout.MASKS, *filter(None, [self.hydra_subfolder])]
        paths = [path for place in ("", *subfolders) for path in (folder / place).glob("*")]
        names = {path.relative_to(folder).as_posix() for path in paths} - {
            n for n in subfolders if (folder / n).is_dir()
        }
        taken = {name for name in names if self._is_written(folder, name)}
        return [folder / name for name in taken - set(manifest.own_files(folder, taken.__contains__))]


def _resolved(path: object) -> Path:
    return Path(str(path)).expanduser().resolve()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        (folder / layout.LOCK).unlink(missing_ok=True)
        folder.rmdir()
