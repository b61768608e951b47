"""Errors that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class UnsuitableDefense(InputError):
    """A defense cannot work on this victim. A sweep gathers these, and names them all at once."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a ' Did you mean ...?' sentence, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some_of(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
