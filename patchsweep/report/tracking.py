"""Weights & Biases: a view of the files that a sweep has already written."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from pydantic import Field, field_validator

from patchsweep.errors import InputError, first_line
from patchsweep.report.figures import SavedFigure, grids
from patchsweep.report.job import Job
from patchsweep.report.leaderboard import COLUMNS, leaderboard
from patchsweep.report.paper_tables import boards
from patchsweep.report.plotting import STYLE, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import pooled_table, summary_table
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.privacy import public_settings
from patchsweep.schema import Schema

log = logging.getLogger(__name__)
# The training curves that are also logged as a mean over a job's patches, with their titles.
CURVES = {"loss": "Loss", "success": "Success in training", "gamma": "γ", "obtrusiveness": "Obtrusiveness"}
PROJECT_NAME = re.compile(r"[^/\\#?%:]{1,128}")
MOST_DELETED_RUNS = 20


class LoggerSettings(Schema):
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    timeout: Annotated[float, Field(ge=1)]

    @field_validator("project")
    @classmethod
    def _check_project(cls, project: str) -> str:
        if not PROJECT_NAME.fullmatch(project):
            raise InputError(
                f"W&B refuses logger.project={project}: it takes 1 to 128 characters, and none of / \\ # ? % :. "
                "A team's name goes in logger.entity."
            )
        return project

    def check(self) -> None:
        if self.mode != "online":
            return
        wandb = import_wandb()
        try:
            wandb.setup(wandb.Settings(silent=True, mode="online"))
            logged_in = wandb.login(prompt=False, verify=False)
        except Exception as error:
            raise InputError(f"The W&B credentials are not valid ({first_line(error)}). Run `wandb login`.") from error
        finally:
            wandb.teardown()
        if not logged_in:
            raise InputError("logger.mode=online needs a W&B key. Run `wandb login`, or set WANDB_API_KEY.")


def log_job(logger: LoggerSettings, job: Job, folder: Path | None = None) -> bool:
    """Log one run with the job's training curves, patches and grids. No test image goes to W&B."""

    def fill(wandb: Any, run: Any) -> None:
        for stage in [] if job.epochs is None else job.epochs.stage.unique():
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/epoch")
        # A run that is taken up again has some of its steps already.
        first_missing = run.step  # Read once, since each read asks the SDK's own process.
        for step, values in enumerate(_curves(job), 1):
            if step >= first_missing:
                run.log(values, step=step, commit=True)
        if task == "evaluate":
            _log_results(wandb, run, job)

    task = job.settings["task"]
    if not (job.finished and (task == "evaluate" or job.epochs is not None)):
        return True
    details = {
        "name": f"job-{job.name}",
        "job_type": task,
        "group": job.sweep_id,
        "config": public_settings(job.settings),
    }
    return _with_run(logger, folder or job.folder, digest(job.sweep_id, job.name), details, fill)


def _curves(job: Job) -> Iterator[dict[str, float]]:
    if job.history is not None:
        curves = job.history.fillna({"target": "none"}).pivot(index="step", columns=["patch", "target"])
        curves.columns = [f"{name}/{patch}-{target}" for name, patch, target in curves.columns]
        means = job.history.query("patch == 'trained'").groupby("step")[[n for n in CURVES if n in job.history]].mean()
        yield from (values.dropna().to_dict() for _, values in curves.join(means.add_prefix("mean/")).iterrows())
    if job.epochs is not None:
        for stage, epochs in job.epochs.groupby("stage", sort=False):
            yield from epochs.drop(columns="stage").add_prefix(f"{stage}/").to_dict("records")


def _log_results(wandb: Any, run: Any, job: Job) -> None:
    alone = Sweep(job.name, [], [job])
    names = {t["index"]: f"{t['name']} ({t['index']})" for t in job.description["targets"]}
    # A per-image patch may hold a part of its photograph.
    names = names or ({None: "untargeted"} if job.description.get("attack", {}).get("is_universal") else {})
    files = {name: job.folder / layout.patch_file(target) for target, name in names.items()}
    if job.description.get("attack", {}).get("is_universal"):
        files |= {f"{name}, aware": job.folder / layout.patch_file(target, "aware") for target, name in names.items()}
    patches = [wandb.Image(str(path), caption=caption) for caption, path in files.items() if path.exists()]
    run.log(
        dict(pages("patches", patches, wandb.Image.MAX_ITEMS))
        | {name: wandb.Image(pixels) for name, pixels in _grid_pixels(alone).items()}
        | {"summary": _table(wandb, summary_table(alone))}
    )
    overall = job.pooled[(job.pooled.metric == "mean_success") | (job.pooled.cells == "as trained")]
    overall = overall.dropna(subset="value").replace({"metric": {"mean_success": "success_rate"}})
    run.summary.update({f"{row.metric}/{row.patch}/{row.cells}": row.value for row in overall.itertuples()})


def log_sweep(logger: LoggerSettings, sweep: Sweep, figures: Sequence[SavedFigure], folder: Path) -> bool:
    """Log one run with the whole sweep's figures and tables."""
    shareable = [figure for figure in figures if not figure.shows_images]

    def fill(wandb: Any, run: Any) -> None:
        tables = {"summary": summary_table(sweep, public=True), "pooled": pooled_table(sweep, public=True)}
        tables |= {} if (ranking := leaderboard(sweep)[COLUMNS]).empty else {"leaderboard": ranking}
        tables |= {board.measure.name: board.figures for board in boards(sweep)}
        run.log(
            {figure.path.stem: wandb.Image(str(figure.path), caption=figure.caption) for figure in shareable}
            | {name: _table(wandb, table) for name, table in tables.items()}
        )
        run.config.update({"unfinished_jobs": [job.name for job in sweep.unfinished]}, allow_val_change=True)

    groups = sorted({job.sweep_id for job in sweep.jobs})
    details = {"name": "summary", "job_type": "summary", "group": groups[0] if len(groups) == 1 else None}
    return _with_run(logger, folder, digest(groups), details | {"config": {"swept": sweep.keys}}, fill)


def _with_run(
    logger: LoggerSettings, folder: Path, key: str, details: dict[str, Any], fill: Callable[[Any, Any], None]
) -> bool:
    """Log to a run, and say whether all arrived. `key` fixes its id, so what is uploaded twice stays one run."""
    if logger.mode == "disabled":
        return True
    wandb, is_online = import_wandb(), logger.mode == "online"
    # Tables are staged as artifacts, by default in the home folder, away from the run that needs them.
    written = [folder / "wandb" / f"staged-{key[:16]}"]
    os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(written[0].absolute())
    private = {"host": "patchsweep", "console": "off", "disable_git": True, "save_code": False, "x_disable_meta": True}
    quiet = {"silent": True, "x_disable_stats": True, "x_save_requirements": False}
    # Without a limit, an outage would hold the job and its GPU for days.
    limits = {"init_timeout": logger.timeout, "finish_timeout": logger.timeout, "finish_timeout_raises": True}
    try:
        settings = wandb.Settings(**private, **quiet, **(limits if is_online else {}), symlink=False)
        place = logger.model_dump(exclude={"timeout"}) | {"resume": "allow" if is_online else None}
        try:
            with _started(wandb, key, **place, **details, dir=folder, settings=settings) as run:
                written.append(folder / "wandb" / Path(run.dir).parent.name)
                fill(wandb, run)
                url = run.url if is_online else None
        finally:
            wandb.teardown()
            manifest.adopt(folder, written)
    except Exception as error:  # The results are on disk, and must not be lost to a view of them.
        log.warning(
            "W&B logging failed: %s\nThe results are on disk, and task=dashboard uploads them.", first_line(error)
        )
        return False
    if url:
        log.info("W&B: %s", url)
    return True


def _started(wandb: Any, key: str, **options: Any) -> Any:
    """Start a run. W&B never reuses a deleted id, so the next follows from `key` too, and a later upload finds it."""
    for attempt in range(MOST_DELETED_RUNS):
        try:
            return wandb.init(id=(digest(key, attempt) if attempt else key)[:16], **options)
        except wandb.Error as error:
            if "previously created and deleted" not in str(error):
                raise
    raise RuntimeError(f"This run has been deleted from W&B {MOST_DELETED_RUNS} times. Use another logger.project.")


def import_wandb() -> Any:
    """Import the SDK with its error reports off, which it reads from the environment as it loads."""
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
