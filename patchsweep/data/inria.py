"""`data=inria`: INRIA Person as it unpacks. No annotation is read, so the victim's clean boxes are the truth."""

from pathlib import Path

from patchsweep.data.listing import ClassLookup, first_folder
from patchsweep.data.parts import Part
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.data.walk import find_pictures


class InriaData(DataSource):
    """Trains on Train/pos and tests on Test/pos. Any other folder is read as data=folder reads it."""

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        root = self.required_root()
        parts = [part for name in ("Train", "Test") if (part := _positives(root, name))]
        if len(parts) < 2:
            return self.read_folder(parts[0] if parts else root, seed, lookup)
        return self.apart(*(self.read_part(Part(part, find_pictures(part).pictures), seed, lookup) for part in parts))

    def tested_in(self, test_root: Path) -> Path:
        return _positives(test_root, "Test") or first_folder(test_root, ["pos"]) or test_root


def _positives(root: Path, part: str) -> Path | None:
    return first_folder(root, [f"{above}{name}/pos" for above in ("", "INRIAPerson/") for name in (part, part.lower())])
