"""Finding the images that a file of labels names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath

from patchsweep.data.decode import has_image_suffix
from patchsweep.data.parts import role_of
from patchsweep.errors import InputError, some_of


class ImageIndex:
    """Tools write a path from any folder, on any system, and with or without its extension."""

    def __init__(self, paths: Sequence[Path]) -> None:
        # By the stem, and by the stem with its folder, since thousands of class folders may number their files alike.
        self._known: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in dict.fromkeys(paths):
            self._known[path.stem,].append(path)
            self._known[path.stem, path.parent.name].append(path)

    def find(self, written: str, listed_in: Path) -> Path | None:
        """Return the image whose path ends most like `written`, unless it lies in another part of a split."""
        named = PurePosixPath(written.strip().replace("\\", "/"))
        stem, role = named.stem if has_image_suffix(named.name) else named.name, _role(named)
        candidates = self._known.get((stem, named.parent.name)) or self._known.get((stem,), [])
        candidates = [path for path in candidates if not role or _role(path) in ("", role)]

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


def _role(path: PurePath) -> str:
    """Look at the nearest two folders, as in train/cat or images/val."""
    return role_of("/".join(reversed(path.parent.parts[-2:])))
