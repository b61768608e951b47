"""What every data set offers: train, validation and test images that do not overlap."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from patchsweep.data.example import Example
from patchsweep.data.listing import ClassLookup, Listing, folder_labels, image_names, read_listing
from patchsweep.errors import InputError, some_of
from patchsweep.schema import Schema, UserPath

Fraction = Annotated[float, Field(ge=0, lt=1)]
MIN_TRAINING_IMAGES = 2
GIVEN = "the given patch, defense or victim"


@dataclass(frozen=True)
class Splits:
    """Each list is in a seeded order, so that its first n examples are a fair sample."""

    train: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    test: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def check_unseen(self, examples: list[Example]) -> None:
        seen = {example.digest for example in self.train + self.validation}
        if shared := [example.name for example in examples if example.digest in seen]:
            raise InputError(
                f"data.test_root holds images that are also used for fitting: {some_of(shared, 3)}. "
                "Remove them from one side, or leave data.test_root out to have one folder split."
            )

    def kept_if_sized(self, size: tuple[int, int]) -> "Splits":
        """Images that already have the victim's size are then used as they are."""
        parts = (self.train, self.validation, self.test)
        train, validation, test = ([example.kept_if_sized(size) for example in part] for part in parts)
        return Splits(train, validation, test, self.notes)


def overlap_warnings(tested: Sequence[Example], known: Mapping[str, Set[str]]) -> list[str]:
    """A data.test_root is used whole, so it can hold the training images of a given patch, defense or victim."""
    seen = {what: sum(example.short_digest in digests for example in tested) for what, digests in known.items()}
    return [f"The {what} was trained on {n} of these test images, which flatters it." for what, n in seen.items() if n]


class DataSource(Schema):
    """The `data` group. A data set implements `read`."""

    name: str
    root: UserPath | None
    test_root: UserPath | None
    labels: bool
    validation_fraction: Fraction
    test_fraction: Fraction
    max_images: PositiveInt

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if self.validation_fraction + self.test_fraction >= 1:
            raise InputError("data.validation_fraction and data.test_fraction leave nothing to train on. Lower them.")
        return self

    @abstractmethod
    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        """The data set's own three splits."""

    def splits(
        self, seed: int, lookup: ClassLookup, *, test_images: int | None, fitting: bool, known: Set[str] = frozenset()
    ) -> Splits:
        """The images of one job.

        `fitting` says whether anything learns from the training images. `known` holds the short digests of the
        photographs that a given patch, defense or victim was trained on.
        """
        splits = self.read(seed, lookup) if fitting or not self.test_root else Splits()
        if self.test_root:
            listing = self.read_folder(
                self.tested_in(self.test_root), seed, lookup, max(self.max_images, test_images or 0)
            )
            splits.check_unseen(listing.examples)
            splits = replace(splits, test=listing.examples, notes=splits.notes + listing.notes)
        elif seen := {example.source for example in splits.test if example.short_digest in known}:
            note = f"Left out of the test, because {GIVEN} was trained on them: {some_of(sorted(seen), 3)}."
            unseen = [example for example in splits.test if example.source not in seen]
            if not unseen:
                raise InputError(f"No test image is left: {GIVEN} was trained on them all. Use its seed, or others.")
            splits = replace(splits, test=unseen, notes=[*splits.notes, note])
        if not splits.test or (fitting and len(splits.train) < MIN_TRAINING_IMAGES):
            raise InputError(
                f"Too few different images: the split leaves {len(splits.train)} to train on and {len(splits.test)} "
                f"to test on, and needs {MIN_TRAINING_IMAGES} and 1. Add images, or change data.test_fraction."
            )
        return replace(splits, test=splits.test[:test_images])

    def clean_images(self, seed: int, size: tuple[int, int]) -> Splits:
        """The same split without labels, for a job that only fits a defense."""
        return self.unlabelled().read(seed, int).kept_if_sized(size)

    def unlabelled(self) -> Self:
        return self.model_copy(update={"labels": False})

    def tested_in(self, test_root: Path) -> Path:
        """The part of it that holds the test images."""
        return test_root

    def required_root(self) -> Path:
        if self.root is None:
            raise InputError(f"data={self.name} needs a folder of images. Add data.root=/path/to/images.")
        return self.root

    def read_folder(self, root: Path, seed: int, lookup: ClassLookup, most: int | None = None) -> Listing:
        names = image_names(root)
        labels = folder_labels(root, names, lookup) if self.labels else {}
        return read_listing(root, names, labels, seed, most or self.max_images)

    def divide(self, listing: Listing, *, test_fraction: float | None = None) -> Splits:
        examples = listing.examples
        test_end = round(len(examples) * (self.test_fraction if test_fraction is None else test_fraction))
        validation_end = test_end + int(len(examples) * self.validation_fraction)
        return Splits(examples[validation_end:], examples[test_end:validation_end], examples[:test_end], listing.notes)

    def apart(self, train: Listing, test: Listing) -> Splits:
        """For a data set with a test part of its own. ImageNet has some pictures in both parts."""
        tested = {example.digest for example in test.examples}
        unseen = [example for example in train.examples if example.digest not in tested]
        notes = train.notes + test.notes
        if left_out := len(train.examples) - len(unseen):
            notes.append(f"Training images left out for being test images too: {left_out}.")
        return replace(self.divide(Listing(unseen, notes), test_fraction=0), test=test.examples)
