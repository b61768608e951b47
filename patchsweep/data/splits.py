"""Training, validation and test images that share no photograph."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from patchsweep.data.example import SHORT_DIGEST, Example
from patchsweep.data.near_copies import group_numbers, innermost, resembling
from patchsweep.errors import InputError

GIVEN = "the given patch, defense or victim"
LARGE_GROUP = 100


@dataclass(frozen=True)
class Splits:
    """Each list is in a seeded order, so that its first n examples are a fair sample."""

    train: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    test: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def kept_if_sized(self, size: tuple[int, int]) -> Splits:
        """Return the splits with the images that already have the victim's size marked to stay as they are."""
        parts = (self.train, self.validation, self.test)
        train, validation, test = ([example.kept_if_sized(size) for example in part] for part in parts)
        return Splits(train, validation, test, self.notes)

    def without_test(self) -> Splits:
        """Return what a defense may be fitted on. Its own attacks lie on the victim's boxes, so it needs no others."""
        train, validation = ([replace(e, objects=None) for e in part] for part in (self.train, self.validation))
        return Splits(train, validation, [], self.notes)

    def tested_on(self, most: int | None, known: Set[str], *, near_copies: bool = True) -> Splits:
        """Keep up to `most` test images, and none of a photograph that `known_images` lists."""
        seen = known_photographs(self.test, {mark for mark in known if near_copies or len(mark) == SHORT_DIGEST})
        unseen = [example for example in self.test if example.photograph not in seen]
        if not unseen:
            raise InputError(
                f"No test image is left: {GIVEN} was trained on them all. Use other images, or its run's seed."
            )
        note = f"Left out of the test, because {GIVEN} was trained on them: {len(self.test) - len(unseen)} images."
        return replace(self, test=unseen[:most], notes=self.notes + [note] * bool(seen))


def without_overlap(parts: Sequence[Sequence[Example]], *, join_near_copies: bool | None) -> list[list[Example]]:
    """Give the near-copies in each part one `photograph`, and leave out the photographs that a later part has too."""
    distinct = {example.digest: example for part in parts for example in part}
    digests = sorted(distinct)
    appearances = tuple(distinct[pixels].appearance for pixels in digests)
    numbers = range(len(digests)) if join_near_copies is False else group_numbers(appearances)
    largest = max(Counter(numbers).values())
    if join_near_copies is None and largest > max(LARGE_GROUP, len(digests) / 3):
        raise InputError(
            f"{largest:,} of the {len(digests):,} images look like near-copies of one another. If they are, as the "
            "frames of a video, set data.join_near_copies=true to count them as one photograph. If they are distinct "
            "images that look alike, as digits do, set it to false."
        )
    number_of = dict(zip(digests, numbers, strict=True))
    joined: list[list[Example]] = []
    taken: set[int] = set()
    for part in reversed(parts):
        groups = defaultdict(list)
        for example in part:
            groups[number_of[example.digest]].append(example)
        kept = [_named(members) for number, members in groups.items() if number not in taken]
        joined.insert(0, in_turn(kept))
        taken.update(groups)
    return joined


def _named(members: list[Example]) -> list[Example]:
    name = min(example.source for example in members)
    return [replace(example, near_copy_of=name) for example in members] if len(members) > 1 else members


def by_photograph(examples: Iterable[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.photograph].append(example)
    return list(groups.values())


def in_turn(groups: Sequence[Sequence[Example]]) -> list[Example]:
    """Take one example of each group, then a second of each, and so on, so that a short list has many photographs."""
    ranked = [(rank, example) for members in groups for rank, example in enumerate(members)]
    return [example for _, example in sorted(ranked, key=lambda pair: pair[0])]


def training_record(examples: Iterable[Example], earlier: Set[str] = frozenset()) -> dict[str, list[str]]:
    """Return what a saved patch, detector or victim records of the photographs that it was trained on."""
    marks = {
        *earlier,
        *chain.from_iterable((e.short_digest, f"{innermost(e.appearance).phashes[0]:016x}") for e in examples),
    }
    digests = {mark for mark in marks if len(mark) == SHORT_DIGEST}
    return {"trained_on": sorted(digests), "trained_on_phashes": sorted(marks - digests)}


def known_images(about: Mapping[str, Any]) -> set[str]:
    """Return the short digests and the perceptual hashes of a file's `training_record`."""
    return {*about.get("trained_on", []), *about.get("trained_on_phashes", [])}


def known_photographs(examples: Sequence[Example], known: Set[str]) -> set[str]:
    phashes = [int(mark, 16) for mark in known if len(mark) != SHORT_DIGEST]
    alike = resembling([example.appearance for example in examples], phashes) if phashes else set()
    return {e.photograph for position, e in enumerate(examples) if position in alike or e.short_digest in known}
