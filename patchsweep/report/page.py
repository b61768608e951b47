"""report.html: one file that needs nothing else."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from patchsweep.metrics.records import CELL
from patchsweep.report.checks import checks, failed_checks
from patchsweep.report.figures import SavedFigure
from patchsweep.report.groups import location_groups
from patchsweep.report.html import write_html
from patchsweep.report.job import Job
from patchsweep.report.leaderboard import leaderboard_note, leaderboard_text
from patchsweep.report.paper_tables import boards, protocol
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import defense_headline, further_tables, headline, subject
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
        further_tables=further_tables(sweep),
        defenses=defense_headline(sweep),
        leaderboard=leaderboard_text(sweep),
        leaderboard_note=leaderboard_note(sweep),
        boards=boards(sweep),
        protocol=protocol(sweep),
        checks=checks(sweep).replace({"passed": {True: "yes", False: "no"}}),
        failed_checks=failed_checks(sweep),
        figures=figures,
        location_groups=location_groups(sweep).to_dict("records"),
        patches={job: _patches(job) for job in sweep.finished},
    )


def _patches(job: Job) -> list[dict[str, Any]]:
    rows = job.summary
    rows = rows[(rows.metric == "success_rate") & rows[CELL].isna().all(axis=1)]
    untargeted: list[dict[str, Any]] = [{"index": None, "name": "untargeted"}] * job.description.get("attack", {}).get(
        "is_universal", False
    )
    return [
        target
        | {
            "path": job.folder / layout.patch_file(target["index"], kind),
            "is_aware": kind == "aware",
            "success": "≥ " * job.is_lower_bound(kind)
            + with_interval(rows[(rows.patch == kind) & (rows.target.isna() | (rows.target == target["index"]))]),
        }
        for target in job.description["targets"][:MOST_PATCHES] or untargeted
        for kind in ["trained", "aware"][: 1 + job.is_aware]
    ]
