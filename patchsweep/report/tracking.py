"""Weights & Biases: a view of the files that a sweep has already written."""

import logging
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg

from patchsweep import layout
from patchsweep.errors import InputError, first_line
from patchsweep.report.figures import SavedFigure, grids
from patchsweep.report.plotting import STYLE
from patchsweep.report.sweep import Job, Sweep
from patchsweep.report.tables import pooled_table, summary_table
from patchsweep.schema import Schema

log = logging.getLogger(__name__)


class LoggerSettings(Schema):
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None

    def check(self) -> None:
        if self.mode != "online":
            return
        try:
            logged_in = _wandb().login(prompt=False, verify=False)
        except Exception as error:
            raise InputError(f"The W&B credentials are not valid ({first_line(error)}). Run `wandb login`.") from error
        if not logged_in:
            raise InputError("logger.mode=online needs a W&B key. Run `wandb login`, or set WANDB_API_KEY.")


def log_job(logger: LoggerSettings, job: Job) -> None:
    """One run with the job's training curves, patches and grids. No test image goes to W&B."""

    def fill(wandb: Any, run: Any) -> None:
        _log_curves(run, job)
        if task == "evaluate":
            _log_results(wandb, run, job)

    task = job.settings["task"]
    if job.finished and (task == "evaluate" or job.epochs is not None):
        details = {"name": f"job-{job.name}", "job_type": task, "group": job.sweep_id, "config": job.settings}
        _with_run(logger, job.folder, details, fill)


def _log_curves(run: Any, job: Job) -> None:
    if job.history is not None:
        curves = job.history.pivot(index="step", columns=["patch", "target"])
        curves.columns = [f"{name}/{patch}-{target}" for name, patch, target in curves.columns]
        for step, values in curves.iterrows():
            run.log(values.dropna().to_dict(), step=step)
    if job.epochs is not None:
        for stage, epochs in job.epochs.groupby("stage", sort=False):
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/epoch")
            for values in epochs.drop(columns="stage").add_prefix(f"{stage}/").to_dict("records"):
                run.log(values)


def _log_results(wandb: Any, run: Any, job: Job) -> None:
    alone = Sweep(job.name, [], [job])
    patches = {f"patch/{t['index']}": layout.patch_file(t["index"]) for t in job.description["targets"]}
    run.log(
        {key: wandb.Image(str(job.folder / file)) for key, file in patches.items()}
        | {name: wandb.Image(pixels) for name, pixels in _grid_pixels(alone).items()}
        | {"summary": _table(wandb, summary_table(alone))}
    )
    overall = job.pooled[(job.pooled.metric == "mean_success") | (job.pooled.cells == "as trained")]
    overall = overall.dropna(subset="value").replace({"metric": {"mean_success": "success_rate"}})
    run.summary.update({f"{row.metric}/{row.patch}/{row.cells}": row.value for row in overall.itertuples()})


def log_sweep(logger: LoggerSettings, sweep: Sweep, figures: Sequence[SavedFigure], folder: Path) -> None:
    """One run with the whole sweep's figures and tables."""
    shareable = [figure for figure in figures if not figure.shows_images]

    def fill(wandb: Any, run: Any) -> None:
        run.log(
            {figure.path.stem: wandb.Image(str(figure.path), caption=figure.caption) for figure in shareable}
            | {"summary": _table(wandb, summary_table(sweep)), "pooled": _table(wandb, pooled_table(sweep))}
        )

    groups = {job.sweep_id for job in sweep.jobs}
    config = {"swept": sweep.keys, "unfinished_jobs": [job.name for job in sweep.unfinished]}
    details = {"name": "summary", "job_type": "summary", "group": groups.pop() if len(groups) == 1 else None}
    _with_run(logger, folder, details | {"config": config}, fill)


def _with_run(logger: LoggerSettings, folder: Path, details: dict[str, Any], fill: Callable[[Any, Any], None]) -> None:
    if logger.mode == "disabled":
        return
    wandb = _wandb()
    # Tables are staged as artifacts, by default in the home folder, away from the run that needs them.
    os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(folder.absolute() / "wandb")
    private = {"console": "off", "disable_git": True, "save_code": False, "x_disable_meta": True}
    quiet = {"silent": logger.mode == "offline", "x_disable_stats": True, "x_save_requirements": False}
    try:
        settings = wandb.Settings(**private, **quiet, symlink=False)
        run_id = uuid.uuid4().hex[:12]  # A WANDB_RUN_ID left in the environment would merge all jobs.
        with wandb.init(**logger.model_dump(), **details, id=run_id, dir=folder, settings=settings) as run:
            fill(wandb, run)
    except Exception as error:  # The results are on disk, and must not be lost to a view of them.
        log.warning("W&B logging failed: %s", first_line(error))
    finally:
        wandb.teardown()


def _wandb() -> Any:
    """Imported on first use: the SDK reads this variable as it loads."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    return wandb


def _table(wandb: Any, table: pd.DataFrame) -> Any:
    rows = table.astype(object).where(table.notna(), None)
    # Beyond these limits the SDK drops rows.
    wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS = max(len(rows), wandb.Table.MAX_ARTIFACT_ROWS)
    return wandb.Table(columns=list(rows.columns), data=rows.to_numpy().tolist())


def _grid_pixels(sweep: Sweep) -> dict[str, np.ndarray]:
    pixels = {}
    with matplotlib.rc_context(STYLE | {"figure.dpi": 150}):
        for drawing in grids(sweep):
            canvas = FigureCanvasAgg(drawing.figure)
            canvas.draw()
            pixels[drawing.name] = np.array(canvas.buffer_rgba())[..., :3]
    return pixels
