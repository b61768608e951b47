"""Reading a .cfg file into its sections."""

import math
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from pathlib import Path

from patchsweep.errors import InputError
from patchsweep.runtime.files import read_text

MOST_BYTES = 1_000_000
NO_EFFECT = {"dilation": "1", "scale": "1"}


@dataclass
class Section:
    """One [kind] and its keys, each with the lines that set it."""

    path: Path
    kind: str
    line: int
    settings: dict[str, list[tuple[int, str]]] = field(default_factory=dict)

    def error(self, problem: str, key: str | None = None) -> InputError:
        line = self.settings[key][-1][0] if key in self.settings else self.line
        return InputError(f"{self.path}, line {line}, [{self.kind}]: {problem}")

    def text(self, key: str, default: str | None = None) -> str:
        values = list(dict.fromkeys(value for _, value in self.settings.get(key, [])))
        if len(values) > 1:
            raise self.error(f"{key} is set to both {values[0]} and {values[1]}. Keep one.", key)
        if values:
            return values[0]
        if default is None:
            raise self.error(f"{key} is missing. Add it.")
        return default

    def numbers[Number: (int, float)](
        self, key: str, kind: Callable[[str], Number], default: object = None
    ) -> list[Number]:
        text = self.text(key, None if default is None else str(default))
        try:
            values = [kind(item) for item in text.rstrip(",").split(",")]
            if all(map(math.isfinite, values)):
                return values
        except ValueError, OverflowError:
            pass
        raise self.error(f"{key}={text} must be {'whole numbers' if kind is int else 'numbers'}.", key)

    def whole(self, key: str, default: int | None = None, *, least: int = 1, most: int = 65536) -> int:
        value, *others = self.numbers(key, int, default)
        if others or not least <= value <= most:
            raise self.error(f"{key}={self.text(key)} must be one whole number from {least} to {most}.", key)
        return value

    def refuse(self, keys: Set[str]) -> None:
        """Refuse these keys unless they are switched off, since what they do to the outputs is not implemented."""
        for key in sorted(keys & self.settings.keys()):
            if self.text(key) != NO_EFFECT.get(key, "0"):
                raise self.error(f"{key}={self.text(key)} is not supported.", key)


def read_sections(path: Path) -> list[Section]:
    """Parse a .cfg file. As in Darknet, spaces mean nothing, and # or ; starts a comment."""
    advice = "Give the model's .cfg text file as victim.cfg, and its .weights as victim.checkpoint."
    sections: list[Section] = []
    for number, line in enumerate(read_text(path, "victim.cfg", MOST_BYTES).split("\n"), 1):
        text = re.sub(r"\s|[#;].*", "", line)
        if heading := re.fullmatch(r"\[(\w+)\]", text):
            sections.append(Section(path, heading[1].lower(), number))
        elif sections and (setting := re.fullmatch(r"(\w+)=(.*)", text)):
            sections[-1].settings.setdefault(setting[1].lower(), []).append((number, setting[2]))
        elif text:
            raise InputError(f"{path}, line {number}: {line[:40]!r} is no [section], nor a key=value in one. {advice}")
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{path} does not start with [net]. {advice}")
    return sections
