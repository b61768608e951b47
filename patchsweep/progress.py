"""Progress bars, on standard error."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str, *, show: bool = True, delay: float = 0) -> tqdm:
    # A log file keeps every redraw, so it gets few.
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=label, total=total, unit=unit, disable=not show, delay=delay, mininterval=interval, maxinterval=60)
