"""What the shipped options of the `victim` group share."""

import glob
import importlib
from abc import abstractmethod
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from patchsweep.errors import InputError
from patchsweep.runtime.files import modified
from patchsweep.victims.base import Victim, VictimSource

# The kinds whose `name` may be a folder.
FROM_FOLDERS = ("hf", "hf_detector", "detr")


class StoredVictim(VictimSource):
    """A victim that its settings alone can load again, as a saved defense needs."""

    kind: ClassVar[str]

    @abstractmethod
    def build(self) -> Victim: ...

    def load(self) -> Any:
        folder = Path(getattr(self, "name", "").removeprefix("local-dir:") or "?").expanduser()
        files = [*self._paths().values(), *(sorted(folder.iterdir()) if folder.is_dir() else ())]
        # An ONNX file may keep its weights in another, whose name starts like its own.
        files += [
            one for file in files if file.suffix == ".onnx" for one in file.parent.glob(f"{glob.escape(file.name)}?*")
        ]
        return _last_built(self, (*(file.absolute() for file in files), *modified(*files)))

    def source(self) -> dict[str, Any]:
        """Return the settings that shape the predictions, with paths that hold in any working folder."""
        settings = self.model_dump(mode="json") | {key: str(path.absolute()) for key, path in self._paths().items()}
        if (name := settings.get("name")) and self.kind in FROM_FOLDERS and Path(name).expanduser().is_dir():
            settings["name"] = str(Path(name).expanduser().absolute())
        return {k: v for k, v in settings.items() if k not in ("class_names", "min_accuracy")} | {"kind": self.kind}

    def _paths(self) -> dict[str, Path]:
        return {key: value for key, value in self if isinstance(value, Path)}


@lru_cache(maxsize=4)
def _last_built(settings: StoredVictim, _modified: object) -> Victim:
    """The last few victims stay loaded while their files are unchanged, since the jobs of a sweep share them."""
    return settings.build()


def optional_library(module: str, needed_by: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{needed_by} needs an optional extra. In the clone, run: pip install '.[{extra}]'") from error
