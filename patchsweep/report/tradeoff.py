"""Recovery against lost predictions, over the values of each defense's hyperparameter."""

from collections.abc import Iterator

from patchsweep.report.comparison import compared
from patchsweep.report.job import Job
from patchsweep.report.plotting import LOOKS, Drawing, look, new_figure, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    """Return a figure for each attack where defenses are compared, and else one for all the jobs."""
    grid = compared(sweep) or {"": {sweep.labels[job]: job for job in sweep.defended}}
    # A defense keeps its look from one attack to the next.
    places = {label: n for n, label in enumerate(dict.fromkeys(label for jobs in grid.values() for label in jobs))}
    parts = [
        (attack, part)
        for attack, jobs in grid.items()
        for _, part in pages("", [pair for pair in jobs.items() if _has_curve(pair[1])], LOOKS)
    ]
    for name, [(attack, labelled)] in pages("tradeoff", parts, 1):
        figure = new_figure(3.3 + 0.15 * (len(labelled) // 4))
        whole, near = figure.subplots(1, 2, sharey=True)
        keys = []
        for label, job in labelled:
            style = look(places[label]) | {"linewidth": 1}
            lost, won = (job.tradeoff[job.tradeoff.metric == m] for m in ("lost_prediction_rate", "recovery_rate"))
            x, y = (100 * rows.loc[rows.chosen, ["value", "low", "high"]].iloc[0] for rows in (lost, won))
            for axes in (whole, near):
                axes.plot(100 * lost.value, 100 * won.value, markersize=0, **style)
                [key] = axes.plot(x.value, y.value, **style)
            keys.append(key)
            cross = [x.low, x.high, None, x.value, x.value], [y.value, y.value, None, y.low, y.high]
            near.plot(*cross, ":", color=style["color"], linewidth=0.8)
        whole.set(xlabel="Lost predictions (%)", ylabel="Recovery (%)", xlim=(-2, 102), ylim=(-2, 102))
        near.set(xlabel="Lost predictions (%), enlarged", xlim=(-0.4, 15))
        labels = [label for label, _ in labelled]
        figure.legend(keys, labels, title=attack or sweep.heading, loc="outside lower center", ncols=4)
        figure.suptitle(f"Recovery against lost predictions: {subject(sweep)}")
        caption = "A line runs over a defense's settings on the test images. The one in use has 95% intervals."
        yield Drawing(name, caption, figure)


def _has_curve(job: Job) -> bool:
    return bool(job.tradeoff.query("metric == 'recovery_rate'").value.notna().any())
