"""Sweeps as they lie on disk."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from patchsweep.errors import InputError, some_of
from patchsweep.report.job import Job
from patchsweep.runtime import layout
from patchsweep.runtime.files import read_json
from patchsweep.runtime.privacy import is_path, public_value

# Keys that change no result, and so never tell jobs apart.
INCIDENTAL_KEYS = ("logger", "store", "trainer.enable_progress_bar", "trainer.checkpoint_seconds", "targets_per_job")
LONGEST_LABEL, MOST_KEYS_IN_LABEL = 32, 6


@dataclass(frozen=True, eq=False)
class Sweep:
    """One or several sweeps' jobs, and the keys that tell them apart."""

    name: str
    keys: list[str]
    jobs: list[Job]

    @property
    def finished(self) -> list[Job]:
        return [job for job in self.jobs if job.finished]

    @property
    def defended(self) -> list[Job]:
        return [job for job in self.finished if job.is_defended]

    @property
    def on_detectors(self) -> list[Job]:
        return [job for job in self.finished if job.task.places_on_objects]

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for job in self.finished for note in job.description["notes"]))

    @property
    def warnings(self) -> list[str]:
        jobs = defaultdict(list)
        for job in self.finished:
            for warning in job.description["warnings"]:
                jobs[warning].append(job.name)
        warnings = [f"Job {some_of(names)}: {warning}" for warning, names in jobs.items()]
        # Jobs from before version 0.5 do not record it.
        precisions = {job.description.get("precision", "") for job in self.finished} - {""}
        if len(precisions) > 1 and "trainer.precision" not in self.keys:
            warnings.append(
                f"The jobs fitted in different precisions: {some_of(sorted(precisions))}. Set trainer.precision."
            )
        bases = [job.test_base for job in self.finished if job.description["training"]]
        keys = {key for base in bases for key in base if len({other[key] for other in bases if key in other}) > 1}
        if unlike := sorted(key for key in keys if f"test.base.{key}" not in self.keys):
            warnings.append(
                "The rows of the grids do not compare, because the jobs were tested on different ranges. Run them as "
                f"one sweep, or give them all the same {' and '.join(f'test.base.{key}' for key in unlike)}."
            )
        return warnings

    @cached_property
    def bounds_note(self) -> str:
        """Name the jobs that have an attack which had not converged, if there are any."""
        jobs = [job for job in self.finished if job.is_lower_bound()]
        which = f" in job {some_of(job.name for job in jobs)}" * (len(jobs) < len(self.jobs))
        note = (
            f"The attack had not converged{which}, so success is a lower bound (≥) and robust accuracy an upper "
            "one (≤). Allow it more steps or queries."
        )
        return note * bool(jobs)

    @property
    def has_attack_on_another_defense(self) -> bool:
        return any(job.attacked_defense and "saliuitl" not in job.settings["defense"]["_target_"] for job in self.jobs)

    @property
    def base_cell(self) -> str:
        """The name of the cell that fixes no axis. A given patch may have been trained for other ranges."""
        return "as trained" if all(job.description["placed_as_trained"] for job in self.finished) else "as configured"

    @cached_property
    def _telling_keys(self) -> list[str]:
        """Drop the keys that differ only because some jobs' attack or defense has no such setting."""

        def is_telling(key: str) -> bool:
            values = [job.value(key) for job in self.jobs if job.has(key)]
            return len(values) == len(self.jobs) or len(set(values)) > 1

        telling = list(filter(is_telling, self.keys))
        # Joined runs may differ in more than a label can hold, and then go by their names.
        return telling if len(telling) <= MOST_KEYS_IN_LABEL else []

    def defense_of(self, job: Job) -> str:
        """Return the name of a job's defense. A swept option goes by its own, since two can configure one defense."""
        return job.value("defense") if "defense" in self.keys else job.settings["defense"]["name"]

    @property
    def heading(self) -> str:
        """What `labels` are the values of."""
        return ", ".join(self._telling_keys) or "job"

    @cached_property
    def labels(self) -> dict[Job, str]:
        labels = {
            job: ", ".join(shortened(job.value(key)) for key in self._telling_keys) or job.name for job in self.jobs
        }
        if len(set(labels.values())) < len(labels):
            return {job: f"{label} (job {job.name})" for job, label in labels.items()}
        return labels


def shortened(text: str) -> str:
    # Each of a few names on its own, or a list of two models would read as one.
    if len(text) > LONGEST_LABEL and re.fullmatch(r"\[[^\[\]{}]+\]", text) and text.count(",") < MOST_KEYS_IN_LABEL:
        return f"[{','.join(map(shortened, text[1:-1].split(',')))}]"
    return text if len(text) <= LONGEST_LABEL else f"…{text[1 - LONGEST_LABEL :]}"


def read_job(plan: dict[str, Any], number: int, folder: Path) -> Job:
    return _job(plan, number, read_json(folder / layout.STATUS), folder)


def _job(plan: dict[str, Any], number: int, status: dict[str, Any], folder: Path = Path()) -> Job:
    # A job that is killed has no chance to say so.
    state = "unfinished" if status["state"] == "running" else status["state"]
    return Job(str(number), plan["id"], plan["jobs"][number], state, status.get("error", ""), folder)


def read_sweeps(folders: Sequence[Path], task: str | None = "evaluate") -> Sweep:
    """Read these folders as one sweep. A `task` of None takes runs of any task."""
    roots = list(dict.fromkeys(folder.resolve() for folder in folders))
    sweeps = list({sweep.jobs[0].sweep_id: sweep for sweep in map(_read_sweep, roots)}.values())
    for sweep in sweeps:
        if (found := sweep.jobs[0].settings["task"]) != task and task:
            raise InputError(f"{sweep.name} holds a run of task={found}, which has no records to report on.")
    if len(sweeps) == 1:
        return _with_public_values(sweeps[0])
    names = [sweep.name for sweep in sweeps]
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    jobs = [replace(job, name=f"{name}/{job.name}") for name, s in zip(names, sweeps, strict=True) for job in s.jobs]
    typed = dict.fromkeys(key for job in jobs for key in job.planned["overrides"])
    differing = [k for k in typed if not k.startswith(INCIDENTAL_KEYS) and len({job.typed(k) for job in jobs}) > 1]
    swept = [key for sweep in sweeps for key in sweep.keys]
    return _with_public_values(Sweep(" + ".join(names), list(dict.fromkeys(swept + differing)), jobs))


def _with_public_values(sweep: Sweep) -> Sweep:
    """Cut swept paths to their last part. Those that end alike are numbered, to tell their jobs apart."""
    public: dict[tuple[str, str], str] = {}
    for key in sweep.keys:
        cut = {typed: public_value(key, typed) for typed in (job.typed(key) for job in sweep.jobs)}
        cut = {typed: short for typed, short in cut.items() if short != typed or is_path(key, typed)}
        are_distinct = len({*cut.values()}) == len(cut)
        public |= {(key, p): cut[p] + ("" if are_distinct else f" ({n})") for n, p in enumerate(cut, 1)}
    values = ({key: public.get((key, job.typed(key)), "") for key in sweep.keys} for job in sweep.jobs)
    return replace(sweep, jobs=[replace(job, public_values=own) for job, own in zip(sweep.jobs, values, strict=True)])


def _read_sweep(root: Path) -> Sweep:
    if not root.is_dir():
        raise InputError(f"There is no folder {root}. Check the path.")
    if not (root / layout.PLAN).is_file():
        raise InputError(f"{root} holds no {layout.PLAN}. Give the top folder of a run or a sweep, not a job's.")
    plan = read_json(root / layout.PLAN)
    jobs = {number: _job(plan, number, {"state": "not run"}) for number in range(len(plan["jobs"]))}
    # Until its parts are joined a job has no results, and a part that failed says why.
    parts = _statuses(root.glob(f"{layout.PARTS}/{plan['id']}/*/{layout.PART_STATUS}"), plan)
    for status, _ in sorted(parts, key=lambda pair: "error" in pair[0]):
        jobs[status["job"]] = _job(plan, status["job"], status if "error" in status else {"state": "unfinished"})
    # Up to format 4, the plan does not name the jobs' folders.
    planned = [root / job["folder"] / layout.STATUS for job in plan["jobs"] if "folder" in job]
    for status, folder in _statuses(planned or root.rglob(layout.STATUS), plan):
        jobs[status["job"]] = _job(plan, status["job"], status, folder)
    return Sweep(root.name, plan["swept"], list(jobs.values()))


def _statuses(paths: Iterable[Path], plan: dict[str, Any]) -> list[tuple[dict[str, Any], Path]]:
    """Return this sweep's status files. The folder may also hold other programs', or an earlier sweep's."""
    found = [(read_json(path), path.parent) for path in paths if layout.is_our_json(path)]
    return [(status, folder) for status, folder in found if status.get("sweep") == plan["id"]]
