"""Running one job so that its folder always says how it ended."""

import logging
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from patchsweep import layout
from patchsweep.errors import first_line
from patchsweep.files import write_json

log = logging.getLogger(__name__)


def run_job(work: Callable[[], None], folder: Path, sweep: str, number: int) -> None:
    """An error is recorded, not raised, so that the other jobs still run. An interruption stops the sweep."""
    started = time.monotonic()

    def record(state: str, **details: str) -> None:
        seconds = round(time.monotonic() - started, 1)
        write_json(
            folder / layout.STATUS, {"sweep": sweep, "job": number, "state": state, "seconds": seconds} | details
        )

    record("running")
    layout.clear_job(folder)
    try:
        work()
    except Exception as error:
        record("failed", error=f"{type(error).__name__}: {first_line(error)}", traceback=traceback.format_exc())
        log.error("Job %d failed: %s (the traceback is in %s)", number, first_line(error), folder / layout.STATUS)
    except (KeyboardInterrupt, SystemExit) as error:  # Lightning turns Ctrl-C and SIGTERM into SystemExit.
        record("interrupted")
        raise KeyboardInterrupt from error
    else:
        record("finished")
