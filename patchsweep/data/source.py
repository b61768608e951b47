"""What every data set offers: train, validation and test images that do not overlap."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from patchsweep.data.decode import DEEPEST_BITS
from patchsweep.data.example import Example
from patchsweep.data.listing import ClassLookup, Listing, folder_labels, photograph_names, read_listing
from patchsweep.data.parts import Part, split_parts
from patchsweep.data.splits import Splits, by_photograph, in_turn, without_overlap
from patchsweep.errors import InputError, some_of
from patchsweep.schema import Schema, UserPath

Fraction = Annotated[float, Field(ge=0, lt=1)]
MIN_TRAINING_IMAGES = 2


class DataSource(Schema):
    """The `data` group. A data set implements `read`."""

    labelled_task: ClassVar[str] = "classification"

    name: str
    root: UserPath | None
    test_root: UserPath | None
    labels: bool
    validation_fraction: Fraction
    test_fraction: Fraction
    max_images: PositiveInt
    bit_depth: Annotated[int, Field(ge=8, le=DEEPEST_BITS)] | None = None
    join_near_copies: bool | None = None

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if self.validation_fraction + self.test_fraction >= 1:
            raise InputError("data.validation_fraction and data.test_fraction leave nothing to train on. Lower them.")
        return self

    @abstractmethod
    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        """Return the data set's own three splits."""

    def splits(self, seed: int, lookup: ClassLookup, *, test_images: int | None, fitting: bool) -> Splits:
        """Return the images of one job, of which `test_images` at least are read from a `test_root`.

        `fitting` says whether anything learns from the training images.
        """
        splits = self.read(seed, lookup) if fitting or not self.test_root else Splits()
        if self.test_root:
            listing = self.read_test_root(seed, lookup, max(self.max_images, test_images or 0))
            splits = self.kept_from(replace(splits, notes=splits.notes + listing.notes), listing.examples)
        if not splits.test or (fitting and len(splits.train) < MIN_TRAINING_IMAGES):
            raise InputError(
                f"Too few different photographs: the split leaves {len(splits.train)} images to train on and "
                f"{len(splits.test)} to test on, and needs {MIN_TRAINING_IMAGES} and 1. Add images, or change "
                "data.test_fraction. Near-copies count as one, unless you set data.join_near_copies=false."
            )
        if (photographs := len(by_photograph(splits.test))) < len({example.source for example in splits.test}):
            note = f"Near-copies count as one photograph: {len(splits.test):,} test images show {photographs:,}."
            splits = replace(splits, notes=[*splits.notes, note])
        return splits

    def clean_images(self, seed: int, size: tuple[int, int]) -> Splits:
        """Return the same split without labels, for a job that only fits a defense."""
        return self.unlabelled().read(seed, int).kept_if_sized(size)

    def unlabelled(self) -> Self:
        return self.model_copy(update={"labels": False})

    def for_task(self, task: str) -> Self:
        return self if task == self.labelled_task else self.unlabelled()

    @property
    def has_boxes(self) -> bool:
        """Whether its test images come with annotated objects."""
        return False

    def required_root(self) -> Path:
        if self.root is None:
            raise InputError(f"data={self.name} needs a folder of images. Add data.root=/path/to/images.")
        return self.root

    def tested_in(self, test_root: Path) -> Path:
        """Return the folder within it that holds the test images."""
        return test_root

    def names_in(self, root: Path) -> tuple[list[str], list[str]]:
        """Return the data set's images in a folder, and notes on what is left out."""
        return photograph_names(root, labelled=self.labels)

    def labels_of(self, part: Part, lookup: ClassLookup) -> dict[str, int]:
        return folder_labels(*part, lookup)

    def read_folder(self, root: Path, seed: int, lookup: ClassLookup) -> Splits:
        """Follow the split that the folder has, or else split it by seed."""
        parts, notes = self._parts(root)
        splits = self.read_parts(parts, seed, lookup)
        return replace(splits, notes=notes + splits.notes)

    def read_parts(self, parts: list[Part], seed: int, lookup: ClassLookup) -> Splits:
        """Follow parts in the order train, val, test, or split a single one by seed."""
        folders = [part.folder.resolve() for part in parts]
        if self.test_root and self.test_root.resolve() in folders[1:]:  # Such as val, which then cannot validate.
            parts = parts[: folders.index(self.test_root.resolve(), 1) + 1]
        listings = [self.read_part(part, seed, lookup) for part in parts]
        return self.apart(*listings) if len(listings) > 1 else self.divide(listings[0])

    def read_test_root(self, seed: int, lookup: ClassLookup, most: int) -> Listing:
        assert self.test_root is not None
        parts, notes = self._parts(self.tested_in(self.test_root))
        listing = self.read_part(parts[-1], seed, lookup, most)
        return Listing(listing.examples, notes + listing.notes)

    def _parts(self, root: Path) -> tuple[list[Part], list[str]]:
        """Return the folder's parts in the order train, val, test, and notes on them."""
        names, notes = self.names_in(root)
        found = split_parts(root, names, labelled=self.labels)
        if outside := len(names) - sum(len(part.names) for part in found.values()) if found else 0:
            notes.append(f"Images left out for lying outside the folder's own split: {outside:,}.")
        # ImageNet and most competitions keep the labels of their test part to themselves.
        has_classes = any(part.has_subfolders for part in found.values())
        if has_classes and {"val", "test"} <= set(found) and not found["test"].has_subfolders:
            del found["test"]
        roles = [role for role in ("train", "val", "test") if role in found]
        if len(roles) > 1:
            notes.append(f"The folder's own split is followed: {', '.join(roles)}.")
        return [found[role] for role in roles] or [Part(root, names)], notes

    def read_part(self, part: Part, seed: int, lookup: ClassLookup, most: int | None = None) -> Listing:
        labels = self.labels_of(part, lookup) if self.labels else {}
        return read_listing(*part, labels, seed, most or self.max_images, self.bit_depth)

    def divide(self, listing: Listing) -> Splits:
        """Split by seed, with all the near-copies of a photograph on one side."""
        [examples], _ = self._separated(listing.examples)
        return Splits(*self._shares(examples, self.test_fraction), listing.notes)

    def apart(self, *listings: Listing) -> Splits:
        """Return the splits of a data set that has its own training and test parts, and perhaps a validation part."""
        (train, *validation, test), notes = self._separated(*(listing.examples for listing in listings))
        fitted = (train, validation[0]) if validation else self._shares(train, 0)[:2]
        return Splits(*fitted, test, [note for listing in listings for note in listing.notes] + notes)

    def kept_from(self, splits: Splits, tested: Sequence[Example]) -> Splits:
        """Put the images of `test_root` in place of the test split, and keep their near-copies out of every fit."""
        seen = {example.digest for example in splits.train + splits.validation}
        if shared := [example.name for example in tested if example.digest in seen]:
            raise InputError(
                f"data.test_root holds images that are also used for fitting: {some_of(shared, 3)}. "
                "Remove them from one side, or leave data.test_root out to have one folder split."
            )
        (fitted, test), notes = self._separated(splits.train + splits.validation, tested)
        kept = {example.digest for example in fitted}
        train, validation = ([e for e in part if e.digest in kept] for part in (splits.train, splits.validation))
        return Splits(train, validation, test, splits.notes + notes)

    def _separated(self, *parts: Sequence[Example]) -> tuple[list[list[Example]], list[str]]:
        separated = without_overlap(parts, join_near_copies=self.join_near_copies)
        left_out = sum(map(len, parts)) - sum(map(len, separated))
        note = f"Images left out of the fits for being copies or near-copies of held-out ones: {left_out:,}."
        return separated, [note] * bool(left_out)

    def _shares(
        self, examples: list[Example], test_fraction: float
    ) -> tuple[list[Example], list[Example], list[Example]]:
        groups = by_photograph(examples)
        test_end = round(len(groups) * test_fraction)
        validation_end = test_end + int(len(groups) * self.validation_fraction)
        return in_turn(groups[validation_end:]), in_turn(groups[test_end:validation_end]), in_turn(groups[:test_end])
