"""Hydra's errors in one or two lines."""

import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException

from patchsweep.cli.user_configs import SHIPPED
from patchsweep.conf import option
from patchsweep.errors import first_line, suggestion

UNKNOWN_KEY = re.compile(r"Could not override '([^']+)'")
UNKNOWN_OPTION = re.compile(r"Could not find '([^']+)/([^/']+)'")
MISSING_LAUNCHER = re.compile(r"Could not (?:find|load) 'hydra/launcher/(ray|submitit_slurm|submitit_local)'")


def explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and (match := MISSING_LAUNCHER.search(text)):
        extra = "ray" if match[1] == "ray" else "slurm"
        return f"This launcher needs an optional extra. In the clone, run: pip install '.[{extra}]'"
    if isinstance(error, MissingConfigException) and (match := UNKNOWN_OPTION.search(text)):
        group, chosen = match.groups()
        own = {"victim": " Any timm model goes in victim.name=.", "target": " Any class goes in target.classes=."}
        return f"There is no {group}={chosen}. Choose from {', '.join(error.options or [])}.{own.get(group, '')}"
    if match := UNKNOWN_KEY.search(text):
        key, owners = match[1], _owners()
        if (SHIPPED / key).is_dir():
            return f"Your config file sets all of {key}, so no option can be chosen. Change the file or single keys."
        if key in owners:
            return (
                f"The setting {key} exists only with {' or '.join(owners[key])}. Add that to the command, "
                f"and where that group is swept, write ++{key}.\n"
                "Every job of a sweep must have it: run any others apart, and join the runs with task=report."
            )
        return f"There is no setting {key}.{suggestion(key, owners)} See --help."
    if isinstance(error, OverrideParseException):
        return f"'{error.override}' is not of the form key=value. Put no spaces around = and commas; see --help."
    if "Ambiguous value for argument" in text:
        return f"{first_line(error)}. Add -m to sweep over the values, or write a list as key=[a,b]."
    return f"{first_line(error).rstrip('.')}. See --help."


def _owners() -> dict[str, list[str]]:
    """Return every key of the shipped configs, with the options that have it."""
    owners: dict[str, list[str]] = {}
    for path in sorted(SHIPPED.rglob("*.yaml")):
        group = path.parent.name if path.parent != SHIPPED else ""
        if group not in ("experiment", "launcher", "size"):
            for key in _keys(option(path), "" if group == "task" else group):
                owners.setdefault(key, []).append(f"{group}={path.stem}")
    return owners


def _keys(node: Any, prefix: str) -> Iterator[str]:
    if prefix:
        yield prefix
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _keys(child, f"{prefix}.{name}" if prefix else name)
