"""The figures of semi-transparent patches: Figures 5 to 7 of the patch study, and the course of γ."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from PIL import Image

from patchsweep.metrics.records import CELL
from patchsweep.report.groups import target_groups, target_names
from patchsweep.report.job import Job
from patchsweep.report.plotting import COLOURS, Drawing, new_figure, pages, running_mean
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject
from patchsweep.runtime import layout

KINDS = {"trained": ("translucent", COLOURS[0], "o"), "opaque": ("opaque control", COLOURS[1], "s")}
GROUP_SIZE, ANATOMIES_PER_FIGURE, MOST_COURSES = 5, 5, 8


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    jobs = [job for job in sweep.finished if job.is_translucent]
    # These two figures do not tell jobs apart, so a defense's points would pass for the attack's own.
    if undefended := [job for job in jobs if not job.is_defended]:
        points = pd.concat(_points(job) for job in undefended)
        groups = target_groups(points[points.patch == "trained"], GROUP_SIZE)
        yield _overall(sweep, undefended, points, groups)
        if len(groups) > 1:
            yield _by_target(sweep, points, groups)
    yield from _anatomies(sweep, jobs)
    yield from _courses(sweep, jobs)


def _points(job: Job) -> pd.DataFrame:
    """Return each patch's success as in training, with its obtrusiveness and its mean scale."""
    rows = job.summary[job.summary[CELL].isna().all(axis=1)]
    opacity = rows[rows.metric == "obtrusiveness"].set_index(["target", "patch"]).value.rename("obtrusiveness")
    points = rows[rows.metric == "success_rate"].join(opacity, on=["target", "patch"], how="inner")
    shrinkage = np.where(points.patch == "opaque", np.sqrt(points.obtrusiveness), 1)
    return points.assign(job=job.name, scale=np.mean(job.description["training"]["scale"]) * shrinkage)


def _overall(sweep: Sweep, jobs: list[Job], points: pd.DataFrame, groups: dict[str, list[int]]) -> Drawing:
    panels = groups if len(groups) > 1 else {}
    figure = new_figure(3.0)
    first, *others = figure.subplots(1, 1 + len(panels), sharex=True, sharey=True, squeeze=False)[0]
    measures = ["obtrusiveness", "value", "scale"]
    means = points.groupby(["job", "patch"])[measures].mean()
    for job in jobs:
        for kind, (_, colour, _) in KINDS.items():
            for rate in job.rates(patch=kind).itertuples():
                means.loc[(job.name, kind), "value"] = rate.value
                x = means.obtrusiveness[job.name, kind]
                first.plot([x, x], [100 * rate.low, 100 * rate.high], color=colour, marker="_", linewidth=1, alpha=0.7)
    _scatter(first, means.reset_index(), "All classes, 95% interval")
    for axes, (group, targets) in zip(others, panels.items(), strict=True):
        chosen = points[points.target.isin(targets)].groupby(["job", "patch"])[measures].mean()
        _scatter(axes, chosen.reset_index(), f"{group.capitalize()} {len(targets)}")
    _finish(first, f"Success against obtrusiveness: {subject(sweep)}")
    caption = (
        "Each undefended job's translucent patches and their opaque controls. A marker's area follows the patch's."
    )
    return Drawing("obtrusiveness", caption, figure)


def _by_target(sweep: Sweep, points: pd.DataFrame, groups: dict[str, list[int]]) -> Drawing:
    figure, names = new_figure(3.4), target_names(sweep)
    panels = figure.subplots(1, len(groups), sharex=True, sharey=True)
    for axes, (group, targets) in zip(panels, groups.items(), strict=True):
        chosen = points[points.target.isin(targets)]
        for _, pair in chosen.groupby(["job", "target"]):
            axes.plot(pair.obtrusiveness, 100 * pair.value, color="grey", linewidth=0.5, zorder=0)
        _scatter(axes, chosen, "\n".join([f"{group.capitalize()}:", *(names[target] for target in targets)]))
    _finish(panels[0], f"Success against obtrusiveness, class by class: {subject(sweep)}")
    return Drawing("obtrusiveness-classes", "A line joins each translucent patch to its opaque control.", figure)


def _scatter(axes: Axes, points: pd.DataFrame, title: str) -> None:
    for kind, (_, colour, marker) in KINDS.items():
        rows = points[points.patch == kind]
        axes.scatter(rows.obtrusiveness, 100 * rows.value, 6 + 300 * rows.scale**2, colour, marker=marker, alpha=0.7)
    axes.set(xlabel="Obtrusiveness", ylim=(-4, 104))
    axes.set_title(title, fontsize=8)
    axes.grid(alpha=0.25)


def _finish(first: Axes, title: str) -> None:
    first.set(ylabel="Success (%)", xlim=(0, first.get_xlim()[1] * 1.1))
    keys = [Line2D([], [], color=c, marker=m, linestyle="", label=label) for label, c, m in KINDS.values()]
    first.figure.legend(handles=keys, loc="outside lower center", ncols=2)
    first.figure.suptitle(title)


def _anatomies(sweep: Sweep, jobs: list[Job]) -> Iterator[Drawing]:
    for name, page in pages("translucent", jobs, ANATOMIES_PER_FIGURE):
        figure = new_figure(0.3 + 1.65 * len(page))
        for job, row in zip(page, figure.subplots(len(page), 5, squeeze=False), strict=True):
            for axes in row:
                axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, (title, pixels) in zip(row, _anatomy(job), strict=False):
                axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
                axes.set_title(title, fontsize=7.5)
            row[0].set_ylabel(sweep.labels[job])
        figure.supylabel(sweep.heading, fontsize=8.5)
        caption = "The first target's mask (white is opaque), colours and opaque control, on the first test image."
        yield Drawing(name, caption, figure, shows_images=True)


def _anatomy(job: Job) -> Iterator[tuple[str, np.ndarray]]:
    def pixels(file: str) -> np.ndarray:
        with Image.open(job.folder / file) as image:
            return np.asarray(image)

    target, examples = (
        (job.description["targets"] or [{"index": None, "name": "untargeted"}])[0],
        job.description["examples"],
    )
    for example in (example for example in examples if example["image"] == examples[0]["image"]):
        if example["patch"] == "aware":
            continue
        patch = pixels(layout.patch_file(target["index"], example["patch"]))
        if example["patch"] == "trained":
            yield f"Mask\nmean {patch[..., 3].mean() / 255:.2f}", patch[..., 3]
        yield f"{'Patch' if example['patch'] == 'trained' else 'Opaque control'}\n{target['name']}", patch[..., :3]
        yield f"Applied, seen as\n{example['patched']}", pixels(example["file"])


def _courses(sweep: Sweep, jobs: list[Job]) -> Iterator[Drawing]:
    for name, page in pages("gamma", jobs, len(COLOURS)):
        figure = new_figure(2.7)
        of_gamma, of_loss, of_opacity = figure.subplots(1, 3, sharex=True)
        for job, colour in zip(page, COLOURS, strict=False):
            assert job.history is not None
            for _, course in list(job.history.query("patch == 'trained'").groupby("target", dropna=False, sort=False))[
                :MOST_COURSES
            ]:
                style = {"color": colour, "linewidth": 0.7}
                of_gamma.plot(course.step, course.gamma, **style)
                of_loss.plot(course.step, running_mean(course.loss), **style)
                of_opacity.plot(course.step, course.obtrusiveness, **style)
        of_gamma.set(xlabel="Step", ylabel="γ")
        if of_gamma.dataLim.ymax > 30 * of_gamma.dataLim.ymin:
            of_gamma.set_yscale("log")
            of_gamma.yaxis.set_major_formatter("{x:g}")
            of_gamma.yaxis.set_minor_formatter("")
        of_loss.set(xlabel="Step", ylabel="Cross-entropy (running mean)", ylim=(0, None))
        of_opacity.set(xlabel="Step", ylabel="Obtrusiveness", ylim=(0, None))
        keys = [Line2D([], [], color=colour) for colour in COLOURS[: len(page)]]
        labels = [sweep.labels[job] for job in page]
        figure.legend(keys, labels, title=sweep.heading, loc="outside lower center", ncols=4)
        yield Drawing(name, f"The course of training, one line per target (at most {MOST_COURSES} a job).", figure)
