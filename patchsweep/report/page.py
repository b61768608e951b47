"""report.html: one file that needs nothing else."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from patchsweep.metrics.records import CELL
from patchsweep.report.figures import SavedFigure
from patchsweep.report.groups import location_groups
from patchsweep.report.html import write_html
from patchsweep.report.job import Job
from patchsweep.report.leaderboard import boards
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import defense_headline, headline, subject
from patchsweep.report.text import with_interval
from patchsweep.runtime import layout

# Keeps the page small when a job has a hundred targets.
MOST_PATCHES = 8


def write_page(sweep: Sweep, figures: Sequence[SavedFigure], folder: Path) -> Path:
    return write_html(
        "page.html",
        folder,
        sweep=sweep,
        subject=subject(sweep),
        table=headline(sweep),
        defenses=defense_headline(sweep),
        boards=boards(sweep),
        figures=figures,
        location_groups=location_groups(sweep).to_dict("records"),
        patches={job: _patches(job) for job in sweep.finished},
    )


def _patches(job: Job) -> list[dict[str, Any]]:
    rows = job.summary
    rows = rows[(rows.metric == "success_rate") & (rows.patch == "trained") & rows[CELL].isna().all(axis=1)]
    return [
        target
        | {
            "path": job.folder / layout.patch_file(target["index"]),
            "success": with_interval(rows[rows.target == target["index"]]),
        }
        for target in job.description["targets"][:MOST_PATCHES]
    ]
