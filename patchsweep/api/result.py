"""What `evaluate` returns."""

import html
import io
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os import PathLike
from pathlib import Path

import pandas as pd

from patchsweep.cli.folders import RunFolder
from patchsweep.commands.report import write_report
from patchsweep.report.frame import sweep_frame
from patchsweep.report.leaderboard import COLUMNS, leaderboard, leaderboard_for_terminal
from patchsweep.report.sweep import read_sweeps
from patchsweep.report.tables import terminal_text
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import read_json
from patchsweep.transforms.patch import Patch


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A finished run, held in memory. `summary` and `pooled` are the rows of summary.csv and pooled.csv."""

    summary: pd.DataFrame
    pooled: pd.DataFrame
    patches: list[Patch]  # The universal ones, job by job and target by target.
    aware_patches: list[Patch]  # Likewise, those that were made against a defense.
    leaderboard: pd.DataFrame  # The rows of leaderboard.csv.
    _text: str
    _plan: dict
    _files: list[dict[str, bytes]]  # Each job's, by their paths in its folder.

    @staticmethod
    def read(root: Path, has_patches: list[bool]) -> Result:
        sweep, files, patches = read_sweeps([root]), [], defaultdict(list)
        for job, is_universal in zip(sweep.jobs, has_patches, strict=True):
            files.append({name: (job.folder / name).read_bytes() for name in manifest.own_files(job.folder)})
            targets = [target["index"] for target in job.description["targets"]] or [None]
            for kind, target in product(["trained", "aware"][: 1 + job.is_aware], targets if is_universal else []):
                patch = Patch.load(job.folder / layout.patch_file(target, kind), allow_transparent=True)
                about = patch.about | {"job": int(job.name), "target": target}
                patches[kind].append(replace(patch, about=about))
        tables = (sweep_frame(sweep, pooled=pooled) for pooled in (False, True))
        text = f"{terminal_text(sweep)}\n\n{leaderboard_for_terminal(sweep)}".rstrip()
        found = (patches["trained"], patches["aware"], leaderboard(sweep)[COLUMNS])
        return Result(next(tables), next(tables), *found, text, read_json(root / layout.PLAN), files)

    @cached_property
    def records(self) -> pd.DataFrame:
        """The rows of every job's records.parquet, behind the columns job, attack and defense."""
        tables = []
        for number, (job, files) in enumerate(zip(self._plan["jobs"], self._files, strict=True)):
            rows = pd.read_parquet(io.BytesIO(files[layout.RECORDS]))
            attack = json.loads(files[layout.DESCRIPTION])["attack"]["name"]
            names = {"job": number, "attack": attack, "defense": job["settings"]["defense"]["name"]}
            tables.append(rows.assign(**names)[[*names, *rows]])
        return pd.concat(tables, ignore_index=True)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the folder that the command line would, and return the path of its report."""
        root, jobs = Path(folder).expanduser().absolute(), self._plan["jobs"]
        run_folder = RunFolder(root, jobs, len(jobs) > 1, None, "the argument of save")
        run_folder.check()
        run_folder.take(self._plan)
        for job, files in zip(jobs, self._files, strict=True):
            with manifest.publishing(root / job["folder"]) as draft:
                for name, content in files.items():
                    (draft / name).parent.mkdir(exist_ok=True)
                    (draft / name).write_bytes(content)
        write_report(read_sweeps([root]), root)
        return root / layout.PAGE

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self._text)}</pre>'
