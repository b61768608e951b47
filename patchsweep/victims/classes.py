"""A victim's classes, and finding one by index, name or WordNet id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from timm.data import ImageNetInfo

from patchsweep.errors import InputError, first_line, some_of, suggestion

WORDNET_ID = re.compile(r"n\d{8}\b")


def _simplified(name: str) -> str:
    return " ".join(re.sub(r"[_\-,]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


class Classes:
    """`aliases[i]` lists the names of output i, the one to display first."""

    def __init__(self, aliases: Sequence[Sequence[str]], advice: str = "") -> None:
        self._advice = advice
        self.names = [names[0] for names in aliases]
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, names in enumerate(aliases):
            for name in names:
                self._indices[_simplified(name)].add(index)

    @staticmethod
    def imagenet(subset: str) -> "Classes":
        info = ImageNetInfo(subset)
        described = zip(info.label_names(), info.label_descriptions(), strict=True)
        return Classes([[*lemmas.split(", "), lemmas, wordnet_id] for wordnet_id, lemmas in described])

    @staticmethod
    def from_file(path: Path, count: int) -> "Classes":
        try:
            names = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read victim.class_names as UTF-8 text ({first_line(error)}).") from error
        if len(names) != count:
            raise InputError(
                f"victim.class_names has {len(names)} names, and the victim has {count} classes. "
                "Give one name a line, in the order of the outputs."
            )
        return Classes([[name] for name in names])

    @staticmethod
    def numbered(count: int) -> "Classes":
        advice = f" Its {count} classes have indices only, unless victim.class_names= gives a file of names."
        return Classes([[f"class {index}"] for index in range(count)], advice)

    def __len__(self) -> int:
        return len(self.names)

    def index(self, query: int | str) -> int:
        name = _simplified(str(query))
        if prefix := WORDNET_ID.match(name):
            name = prefix.group()
        if re.fullmatch(r"-?\d+", str(query).strip()):
            named = self._indices.get(str(query).strip())
            if named is None and not 0 <= int(query) < len(self):
                raise InputError(f"The victim has no class {query}: its indices run from 0 to {len(self) - 1}.")
            found = named or {int(query)}
        else:
            found = self._indices.get(name, set())
        if not found:
            raise InputError(f"The victim has no class '{query}'.{self._advice or suggestion(name, self._indices)}")
        if len(found) > 1:
            options = some_of(f"{index} ({self.names[index]})" for index in sorted(found))
            raise InputError(f"'{query}' names several classes: {options}. Use the index or the WordNet id.")
        return next(iter(found))
