"""The terminal: progress bars on standard error, and text that it cannot encode."""

import io
import sys

from tqdm import tqdm


def escape_unprintable() -> None:
    """Escape what the terminal cannot encode. On Windows, redirected output lacks γ and many names."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def progress_bar(label: str, total: int, unit: str, *, show: bool = True, delay: float = 0) -> tqdm:
    # A log file keeps every redraw, so it gets few. A notebook redraws in place.
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
    return tqdm(desc=label, total=total, unit=unit, disable=not show, delay=delay, mininterval=interval, maxinterval=60)
