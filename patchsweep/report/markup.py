"""Tables of text as Markdown and LaTeX, in which users' text stays text."""

import re
from pathlib import Path

import pandas as pd

from patchsweep.runtime.files import replacing

MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#!:@]|(?<![^\W_])_|_(?![^\W_])")
# pandas leaves these, and LaTeX's default font prints other characters for them.
LATEX_SYMBOLS = str.maketrans(
    {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "–": "--",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)


def markdown(text: pd.DataFrame, bold: pd.DataFrame, note: str) -> str:
    table = text.map(_plain)
    table = table.mask(bold, table.map("**{}**".format)).rename(index=_plain, columns=_plain).rename_axis("defense")
    return f"{table.to_markdown(disable_numparse=True)}\n\n{_plain(note)}\n"


def _plain(label: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(label.split()))


def latex(text: pd.DataFrame, bold: pd.DataFrame, note: str) -> str:
    styled = text.style.format(escape="latex").apply(
        lambda _: bold.map({True: "textbf:--rwrap;", False: ""}.get), axis=None
    )
    for axis in ("index", "columns"):
        styled = styled.format_index(escape="latex", axis=axis)
    return f"{styled.to_latex(hrules=True)}% {' '.join(note.split())}\n".translate(LATEX_SYMBOLS)


def write_markup(text: pd.DataFrame, bold: pd.DataFrame, note: str, stem: Path) -> None:
    """Write a table that has defenses for rows as a .md and a .tex file."""
    for suffix, convert in ((".md", markdown), (".tex", latex)):
        with replacing(stem.with_suffix(suffix)) as partial:
            partial.write_text(convert(text, bold, note), encoding="utf-8", errors="backslashreplace")
