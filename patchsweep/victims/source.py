"""What the shipped options of the `victim` group share."""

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
        return _last_built(self, modified(*self._paths().values()))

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
