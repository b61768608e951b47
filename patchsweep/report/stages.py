"""A defense's stages on example images: input, mask and filled image, and Saliuitl's maps and curves between them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from safetensors.torch import load_file
from torch import Tensor

from patchsweep.report.job import Job
from patchsweep.report.plotting import COLOURS, Drawing, new_figure, pages
from patchsweep.report.scan import tinted
from patchsweep.report.sweep import Sweep, shortened

CURVES = ("active cells", "clusters", "mean distance", "its deviation")
# Each figure adds about a megabyte to the page.
MOST_JOBS = 6
SHOWN_THRESHOLDS = (0.35, 0.5, 0.65, 0.8)


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    staged = [job for job in sweep.defended if job.description["stages"]]
    for name, [job] in pages("stages", staged[:MOST_JOBS], 1):
        examples = job.description["stages"]
        figure = new_figure(0.3 + 1.6 * len(examples))
        for row, example in zip(figure.subfigures(len(examples), squeeze=False).flat, examples, strict=True):
            _draw(row, job, example)
        figure.suptitle(f"The defense's stages: {sweep.heading} = {sweep.labels[job]}")
        curves = ", ".join(f"{c} ({n})" for c, n in zip(CURVES, ("blue", "orange", "green", "pink"), strict=True))
        caption = "The first test images, whatever their outcome."
        caption += f" The curves, each over its maximum: {curves}." * ("layer" in job.description["defense"])
        yield Drawing(name, caption, figure, shows_images=True)


def _draw(row: SubFigure, job: Job, example: dict[str, Any]) -> None:
    stages = load_file(job.folder / example["file"])
    layout = "IIFFabCCMMPP;IIFFcdCCMMPP" if "curves" in stages else "IMP"
    panels = row.subplot_mosaic(layout, gridspec_kw={"wspace": 0, "hspace": 0})
    row.suptitle(example["kind"].capitalize(), fontsize=7.5, x=0.01, ha="left", weight="bold")
    _picture(panels["I"], stages["input"], f"Input\n{shortened(example['prediction'])}")
    if "curves" in stages:
        _draw_ensemble(panels, stages)
    mask = stages["mask"]
    _picture(panels["M"], tinted(stages["input"], mask), f"Mask\n{mask.float().mean():.1%} of the image")
    _picture(
        panels["P"], stages["filled"], f"{'Filled' if mask.any() else 'Unchanged'}\n{shortened(example['recovered'])}"
    )


def _draw_ensemble(panels: dict[str, Axes], stages: dict[str, Tensor]) -> None:
    _picture(panels["F"], stages["feature_map"], "Feature map")
    count = len(stages["binary_maps"])
    for key, share in zip("abcd", SHOWN_THRESHOLDS, strict=True):
        step = min(round(share * count), count - 1)
        _picture(panels[key], stages["binary_maps"][step], f"β {step / count:.2f}", vmin=0, vmax=1)
    for curve, colour in zip(stages["curves"].numpy(), COLOURS, strict=False):
        panels["C"].plot(np.arange(count) / count, curve / (curve.max() or 1), color=colour, linewidth=0.9)
    decision = f"score {float(stages['score']):.3f}, {'flagged' if stages['flagged'] else 'not flagged'}"
    panels["C"].set(xticks=[], yticks=[], box_aspect=1)
    panels["C"].set_xlabel(f"Attributes over β\n{decision}", fontsize=6.5, labelpad=2)


def _picture(axes: Axes, pixels: Tensor, label: str, **style: Any) -> None:
    shown = pixels.permute(1, 2, 0).clamp(0, 1) if pixels.ndim == 3 else pixels
    axes.imshow(shown.numpy(), interpolation="nearest", **style)
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_xlabel(label, fontsize=6.5, labelpad=2, wrap=True)
