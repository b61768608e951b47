"""A victim's classes, and finding one by index, name or WordNet id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from timm.data import ImageNetInfo

from patchsweep.errors import InputError, some_of, suggestion
from patchsweep.victims.class_file import read_class_file

WORDNET_ID = re.compile(r"n\d{8}\b")
# Published lists of ImageNet's names differ in a few, such as crane and maillot.
DISAGREEING_SHARE = 0.03


def _simplified(name: str) -> str:
    return " ".join(re.sub(r"[_\-,]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


class Classes:
    """`aliases[i]` lists the names of output i, the one to display first."""

    def __init__(self, aliases: Sequence[Sequence[str]], advice: str = "") -> None:
        self._advice, self.aliases = advice, aliases
        self.names = [names[0] if names else f"class {index}" for index, names in enumerate(aliases)]
        self._indices: dict[str, set[int]] = defaultdict(set)
        synonyms = defaultdict(set)
        for index, names in enumerate(aliases):
            for name in {self.names[index], *names}:
                self._indices[_simplified(name)].add(index)
                for synonym in name.split(", "):
                    synonyms[_simplified(synonym)].add(index)
        # A part of "tench, Tinca tinca" counts only where no class has it for its whole name.
        self._indices = synonyms | self._indices

    @staticmethod
    @cache
    def imagenet(subset: str) -> Classes:
        info = ImageNetInfo(subset)
        described = zip(info.label_names(), info.label_descriptions(), strict=True)
        return Classes([[*lemmas.split(", "), lemmas, wordnet_id] for wordnet_id, lemmas in described])

    @staticmethod
    def from_file(path: Path, count: int) -> Classes:
        return Classes(read_class_file(path, count))

    @staticmethod
    def numbered(count: int) -> Classes:
        advice = f" Its {count} classes have indices only, unless victim.class_names= gives a file of names."
        return Classes([[]] * count, advice)

    def __len__(self) -> int:
        return len(self.names)

    def with_wordnet_ids(self) -> Classes:
        """Give ImageNet's classes their id where only the name is listed, and their names where only the id is."""
        imagenet = Classes.imagenet("imagenet-1k")
        places = imagenet._places_of(self)
        agreeing = sum(index in found for index, found in enumerate(places))
        if len(self) == len(imagenet) and 2 * agreeing > len(self) and not self.misplaced_in(imagenet):
            places = [{index} for index in range(len(self))]
        completed = []
        for names, found in zip(self.aliases, places, strict=True):
            known = imagenet.aliases[min(found)] if len(found) == 1 else []
            ids = [name for name in names if WORDNET_ID.match(name)]
            completed.append([*known, *names] if len(ids) == len(names) else names if ids else [*names, *known[-1:]])
        return Classes(completed, self._advice)

    def misplaced_in(self, known: Classes) -> list[str]:
        """Return the names that `known` has at other outputs, unless they are too few to mean another order."""
        places = enumerate(known._places_of(self))
        moved = [self.names[index] for index, found in places if found and index not in found]
        return [] if len(self) >= 1000 and len(moved) <= DISAGREEING_SHARE * len(self) else moved

    def match(self, other: Classes, index: int) -> int:
        """Return our index of `other`'s class."""
        return index if self.has_order_of(other) else self.index(other.names[index])

    def has_order_of(self, other: Classes) -> bool:
        """Say whether both list the same classes alike. Classes without names are taken to."""
        shared = sum(map(bool, other._places_of(self)))
        is_comparable = 2 * shared > len(self) or not (any(self.aliases) and any(other.aliases))
        return len(self) == len(other) and is_comparable and not self.misplaced_in(other)

    def _places_of(self, other: Classes) -> list[set[int]]:
        """Return, for each of `other`'s classes, our indices that share its id or else its name."""
        keys = (sorted(map(_simplified, names), key=lambda key: not WORDNET_ID.match(key)) for names in other.aliases)
        return [next((self._indices[key] for key in own if key in self._indices), set()) for own in keys]

    def index(self, query: int | str) -> int:
        name = _simplified(str(query))
        if (prefix := WORDNET_ID.match(name)) and name not in self._indices:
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
