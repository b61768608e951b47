"""Finding the images that a file of labels names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from patchsweep.data.decode import has_image_suffix
from patchsweep.errors import InputError, some_of


class ImageIndex:
    """Tools write a path from any folder, on any system, and with or without its extension."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in dict.fromkeys(paths):
            self._by_stem[path.stem].append(path)

    def find(self, written: str, listed_in: Path) -> Path | None:
        """Return the image whose path ends most like `written`."""
        named = PurePosixPath(written.strip().replace("\\", "/"))
        candidates = self._by_stem.get(named.stem if has_image_suffix(named.name) else named.name, [])

        def likeness(path: Path) -> tuple[int, bool]:
            pairs = zip(reversed(path.parent.parts), reversed(named.parent.parts), strict=False)
            shared = [*(ours == theirs for ours, theirs in pairs), False].index(False)
            return shared, path.name == named.name

        if len(candidates) > 1:
            best = max(map(likeness, candidates))
            if len(candidates := [path for path in candidates if likeness(path) == best]) > 1:
                raise InputError(
                    f"{listed_in} names {written}, which may be any of {some_of(candidates, 3)}. "
                    "Set data.root to the one folder that it describes."
                )
        return candidates[0] if candidates else None

    def find_all(self, written: Sequence[str], listed_in: Path, folder: object) -> list[Path]:
        found = [self.find(name, listed_in) for name in written]
        if missing := [name for name, path in zip(written, found, strict=True) if path is None]:
            raise InputError(
                f"{listed_in} lists {len(missing):,} of {len(written):,} images that {folder} lacks: "
                f"{some_of(missing, 3)}. Add them, take them out of that file, or check data.root."
            )
        return [path for path in found if path]
