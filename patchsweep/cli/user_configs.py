"""The user's own config files: they come before the shipped ones, and are read as people really save them."""

import argparse
import re
from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from patchsweep.errors import InputError, first_line
from patchsweep.runtime.files import read_text

SHIPPED = Path(str(files("patchsweep.conf")))
MOST_BYTES = 1_000_000
# A file with these is what `--cfg job` prints.
ALL_SETTINGS = {"task", "seed", "data", "attack", "victim", "trainer"}
# The user's config.yaml goes by this name, so that it can build on ours.
OWN_CONFIG = "own_config"
# No-break spaces where YAML needs plain ones, as text copied from a page has them.
ODD_SPACES = re.compile(r"(?m)(?:^|(?<=[:,#\]-]))[ \xa0\u202f]+|[ \xa0\u202f]+(?=#|$)")


def with_user_configs(arguments: Sequence[str]) -> list[str]:
    """Take --config-dir and --config-path out of Hydra's hands, since it would search such a folder last."""
    parser = argparse.ArgumentParser(prog="patchsweep", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folders", action="append", default=[])
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--cfg", "-c")  # Or -c would be taken for the start of -cd.
    given, rest = parser.parse_known_args(arguments)
    UserFolders.folders = [Path(folder).expanduser().absolute() for folder in given.folders]
    if missing := [folder for folder in UserFolders.folders if not folder.is_dir()]:
        raise InputError(f"There is no config folder {missing[0]}. Check the path.")
    for plugin in (UserFolders, UserConfigSource):
        Plugins.instance().register(plugin)
    name = re.sub(r"\.ya?ml$", "", given.config_name)
    if name == "config" and any((folder / "config.yaml").is_file() for folder in UserFolders.folders):
        name = OWN_CONFIG
    return [*rest, "--config-name", name, *(["--cfg", given.cfg] if given.cfg else [])]


class UserFolders(SearchPathPlugin):
    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.prepend("user", f"{UserConfigSource.scheme()}://{folder}", SearchPathQuery(provider="main"))


class UserConfigSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") != "config" and self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        text, content = _read(self._file(config_path))
        header = self._get_header_dict(re.sub(r"(?m)^---.*", "", text))
        group = config_path.rpartition("/")[0]
        namesake = SHIPPED / f"{config_path.removesuffix('.yaml')}.yaml"
        if not group:
            content = content if namesake.is_file() else _as_primary(content)
        elif not header["package"] and (group in ("experiment", "task") or isinstance(content.get(group), dict)):
            header["package"] = "_global_"
        if group and header["package"] == "_global_":
            content = _with_options(content, group)
        elif group and namesake.is_file() and not {"_target_", "defaults"} & set(content):
            content = _over_namesake(content, namesake)
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.create(content), header)

    def _file(self, config_path: str) -> Path:
        name = config_path.removesuffix(".yaml")
        path = Path(self.path) / f"{'config' if name == OWN_CONFIG else name}.yaml"
        return path if path.exists() else path.with_suffix(".yml")


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    text = ODD_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(path, "a config file", MOST_BYTES))
    try:
        content = OmegaConf.to_container(OmegaConf.create(text)) if yaml.compose(text) else {}
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        has_tab = "\t" in text.split("\n")[number]
        cause = (
            "it has a tab, and YAML takes only spaces"
            if has_tab
            else " ".join(filter(None, [error.context, error.problem]))
        )
        raise InputError(f"{path}, line {number + 1}: {cause}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise InputError(f"{path} is not a YAML file of keys and values ({first_line(error)}).") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}, line 1: it holds a list. Write one key: value a line.")
    for number, line in enumerate(text.split("\n"), 1):
        if "\ufffd" in re.sub(r"(^|\s)#.*", "", line):
            raise InputError(f"{path}, line {number}: it is not UTF-8 text. Save the file as UTF-8.")
    return text, {str(key): value for key, value in content.items()}


def _as_primary(content: dict[str, Any]) -> dict[str, Any]:
    """Complete a --config-name file. What `--cfg job` prints has every setting, and lacks only Hydra's own."""
    defaults = content.get("defaults", [])
    if "config" in defaults or "program" in defaults:
        return content
    base = "program" if set(content) >= ALL_SETTINGS else "config"
    if base == "config":
        content, chosen = _without_choices(content)
        defaults = [*defaults, *chosen]
    return content | {"defaults": [base, *["_self_"] * ("_self_" not in defaults), *defaults]}


def _without_choices(content: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Read `defense: fns` as the command line's defense=fns, and return those choices as Hydra's overrides."""
    chosen = {key: value for key, value in content.items() if isinstance(value, str) and (SHIPPED / key).is_dir()}
    rest = {key: value for key, value in content.items() if key not in chosen}
    return rest, [{f"override /{group}": option} for group, option in chosen.items()]


def _over_namesake(content: dict[str, Any], namesake: Path) -> dict[str, Any]:
    """A file that replaces a shipped one may leave out the keys that it does not change."""
    text, shipped = _read(namesake)
    if "@package _global_" in text:
        return content
    return OmegaConf.to_container(OmegaConf.merge(shipped, content))  # type: ignore[return-value]


def _with_options(content: dict[str, Any], own_group: str) -> dict[str, Any]:
    """Select the option whose `_target_` the file gives, or the keys of the default option would be mixed in."""
    content, options = (content, []) if own_group == "task" else _without_choices(content)
    for group in {"data", "attack", "defense", "victim"} - {own_group}:
        if (
            "defaults" not in content
            and isinstance(content.get(group), dict)
            and (target := content[group].get("_target_"))
        ):
            paths = (
                path for path in sorted(SHIPPED.glob(f"{group}/*.yaml")) if f" {target}\n" in path.read_text("utf-8")
            )
            options += [{f"override /{group}": path.stem} for path in islice(paths, 1)]
    return content | {"defaults": [*content.get("defaults", ["_self_"]), *options]} if options else content
