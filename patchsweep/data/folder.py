"""The user's own images: class folders, or a flat folder without labels."""

from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits


class FolderData(DataSource):
    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        return self.read_folder(self.required_root(), seed, lookup)
