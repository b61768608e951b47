"""report.html: one file that needs nothing else."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from omegaconf import OmegaConf
from PIL import Image

from patchsweep.evaluation import layout
from patchsweep.evaluation.records import CELL
from patchsweep.files import replacing
from patchsweep.report.figures import SavedFigure
from patchsweep.report.groups import location_groups
from patchsweep.report.sweep import Job, Sweep
from patchsweep.report.tables import headline, subject, with_interval

# Keeps the page small when a job has a hundred targets.
MOST_PATCHES = 8


def write_page(sweep: Sweep, figures: Sequence[SavedFigure], folder: Path) -> Path:
    environment = Environment(loader=PackageLoader("patchsweep.report", ""), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"png": _png, "jpeg": _jpeg, "yaml": OmegaConf.to_yaml}
    page = environment.get_template("page.html").render(
        sweep=sweep,
        subject=subject(sweep),
        table=headline(sweep),
        figures=figures,
        location_groups=location_groups(sweep).to_dict("records"),
        patches={job: _patches(job) for job in sweep.finished},
    )
    with replacing(folder / "report.html") as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / "report.html"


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


def _png(path: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _jpeg(path: Path) -> str:
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
