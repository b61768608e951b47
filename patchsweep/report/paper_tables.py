"""The Saliuitl paper's Tables 1 and 2: each defense under each attack, and the winner where the images show one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pandas as pd

from patchsweep.metrics import paired
from patchsweep.metrics.intervals import ESTIMATE
from patchsweep.report.comparison import Grid, compared, entered
from patchsweep.report.job import Job
from patchsweep.report.markup import write_markup
from patchsweep.report.sweep import Sweep
from patchsweep.report.text import UNDEFINED, as_fraction, with_interval, write_csv
from patchsweep.runtime import layout

PROTOCOL = "These tables keep the Saliuitl paper's protocol: the attacker does not know the defense."


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    # Each with its sign in the sum that ranks the defenses.
    metrics: dict[str, int]
    as_text: Callable[[pd.DataFrame], str]
    test: paired.PairedTest
    needs_boxes: bool


MEASURES = [
    Measure(
        "table1",
        "Table 1. Recovery rate / lost prediction rate",
        {"recovery_rate": 1, "lost_prediction_rate": -1},
        with_interval,
        paired.on_rates,
        needs_boxes=False,
    ),
    Measure(
        "table2",
        "Table 2. Adversarial nmAP / clean nmAP",
        {"adversarial_nmap": 1, "clean_nmap": 1},
        as_fraction,
        paired.on_nmaps,
        needs_boxes=True,
    ),
]


@dataclass(frozen=True)
class Board:
    """`figures` has a row per attack, defense and metric. `text` and `winners` have defenses for rows."""

    measure: Measure
    figures: pd.DataFrame
    text: pd.DataFrame
    winners: pd.DataFrame

    def marked(self, mark: str) -> pd.DataFrame:
        return self.text.mask(self.winners, self.text.map(mark.format))


@lru_cache(maxsize=1)
def boards(sweep: Sweep) -> list[Board]:
    grid = compared(sweep)
    on_boxes = {
        attack: jobs for attack, jobs in grid.items() if all(job.task.places_on_objects for job in jobs.values())
    }
    parts = [(measure, on_boxes if measure.needs_boxes else grid) for measure in MEASURES]
    return [_board(measure, {attack: entered(sweep)[attack] for attack in part}) for measure, part in parts if part]


def _board(measure: Measure, grid: Grid) -> Board:
    defenses = list(dict.fromkeys(defense for jobs in grid.values() for defense in jobs))
    text, winners = (pd.DataFrame(filler, defenses, list(grid)) for filler in (UNDEFINED, False))
    figures = []
    for attack, entrants in grid.items():
        jobs = {name: job for name, job in entrants.items() if job.finished}
        for name in entrants.keys() - jobs.keys():
            text.loc[name, attack] = entrants[name].state
        rates = {name: [job.rates(m, "trained") for m in measure.metrics] for name, job in jobs.items()}
        # A defense with no result may be the best.
        winner = _winner(measure, jobs, rates) if jobs == entrants else None
        for defense, rows in rates.items():
            count = int(rows[0].n.sum())
            sign = "≤ " * (count > 0 and jobs[defense].is_lower_bound("trained"))
            text.loc[defense, attack] = (
                sign + f"{' / '.join(map(measure.as_text, rows)) if count else UNDEFINED}, n={count}"
            )
            winners.loc[defense, attack] = defense == winner
            labels = {"attack": attack, "defense": defense, "job": jobs[defense].name, "winner": defense == winner}
            figures.append(pd.concat(rows).assign(**labels)[[*labels, "metric", *ESTIMATE]])
    return Board(measure, pd.concat(figures, ignore_index=True), text, winners)


def _winner(measure: Measure, jobs: dict[str, Job], rates: dict[str, list[pd.DataFrame]]) -> str | None:
    signs = measure.metrics.values()
    scores = {name: sum(s * r.value.mean() for s, r in zip(signs, rows, strict=True)) for name, rows in rates.items()}
    # The runner-up comes first, since it is the likeliest to end the search.
    leader, *others = pd.Series(scores).sort_values(ascending=False, kind="stable").index

    def attacks(defense: str) -> pd.DataFrame:
        return paired.effective_attacks(jobs[defense].folder / layout.RECORDS, with_boxes=measure.needs_boxes)

    return leader if others and paired.beats_all(attacks(leader), map(attacks, others), measure.test) else None


def write_boards(sweep: Sweep, folder: Path) -> None:
    for board in boards(sweep):
        write_csv(board.figures, folder / f"{board.measure.name}.csv")
        write_markup(board.text, board.winners, protocol(sweep), folder / board.measure.name)


def protocol(sweep: Sweep) -> str:
    exception = " Only attack=adaptive knows one, which is Saliuitl." * any(job.attacked_defense for job in sweep.jobs)
    return f"{PROTOCOL}{exception} {sweep.bounds_note}".strip()


def boards_text(sweep: Sweep) -> str:
    note = "* beats every other defense on the same attacked images. With no star, those images show no winner."
    tables = [f"{board.measure.title}\n{board.marked('* {}').to_string()}\n\n" for board in boards(sweep)]
    return "".join([*tables, f"{note}\n{protocol(sweep)}\n\n"]) if tables else ""
