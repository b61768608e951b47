"""`task=report`, which is also how every sweep ends."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from patchsweep.errors import InputError
from patchsweep.report.checks import checks
from patchsweep.report.cost import cost_table
from patchsweep.report.figures import SavedFigure, save_figures
from patchsweep.report.leaderboard import leaderboard_for_terminal, write_leaderboard
from patchsweep.report.page import write_page
from patchsweep.report.paper_tables import boards_text, write_boards
from patchsweep.report.stealth import stealth_table
from patchsweep.report.sweep import Sweep, read_sweeps
from patchsweep.report.tables import terminal_text, write_tables
from patchsweep.report.tracking import LoggerSettings, log_sweep
from patchsweep.runtime import layout, manifest
from patchsweep.schema import Many, Schema, UserPath


class ReportSettings(Schema):
    runs: Many[UserPath]


class ReportTask(Schema):
    report: ReportSettings
    logger: LoggerSettings

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        return cls.parse({key: config[key] for key in cls.model_fields})

    def check(self) -> None:
        self.read()

    def read(self) -> Sweep:
        if not self.report.runs:
            raise InputError("task=report needs folders to read. Add report.runs=[outputs/first,outputs/second].")
        self.logger.check()
        return read_sweeps(self.report.runs)


def write_report(sweep: Sweep, folder: Path) -> list[SavedFigure]:
    with manifest.publishing(folder) as draft:
        write_tables(
            sweep,
            draft,
            {"stealth.csv": stealth_table(sweep), "cost.csv": cost_table(sweep), "checks.csv": checks(sweep)},
        )
        write_leaderboard(sweep, draft)
        write_boards(sweep, draft)
        figures = save_figures(sweep, draft)
        write_page(sweep, figures, draft)
    return [replace(figure, path=folder / figure.path.name) for figure in figures]


def publish(sweep: Sweep, folder: Path, logger: LoggerSettings) -> None:
    """Write the tables, figures and page into `folder`, print the headline table, and tell W&B."""
    figures = write_report(sweep, folder)
    tables = f"{terminal_text(sweep)}\n\n{boards_text(sweep)}{leaderboard_for_terminal(sweep)}"
    print(f"\n{tables}Report: {folder / layout.PAGE}", flush=True)
    log_sweep(logger, sweep, figures, folder)
