"""Making what people type acceptable to Hydra's override grammar."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from patchsweep.conf import FOLDER
from patchsweep.errors import InputError
from patchsweep.runtime.privacy import PATH_KEY

OVERRIDE = re.compile(r"(?P<key>[+~]*\w[\w./@]*)=(?P<value>.*)", re.DOTALL)
LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+)""")


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Quote paths and free text, and gather the overrides, which Hydra cannot take on both sides of a flag."""
    matches = [OVERRIDE.fullmatch(argument) for argument in arguments]
    overrides = [f"{match['key']}={_value(match['key'], match['value'])}" for match in matches if match]
    return _with_size(overrides) + [argument for argument, match in zip(arguments, matches, strict=True) if not match]


def _with_size(overrides: list[str]) -> list[str]:
    """Fold `size` into the experiment's name, since Hydra lets no option depend on another group's choice."""
    sizes = [one.removeprefix("size=") for one in overrides if one.startswith("size=")]
    rest = [one for one in overrides if not one.startswith("size=")]
    if not sizes:
        return rest
    name = dict(one.split("=", 1) for one in rest).get("experiment", "").removesuffix("_small")
    if sizes[-1] not in ("paper", "small") or not (FOLDER / f"experiment/{name}.yaml").is_file():
        raise InputError(
            "size is paper or small, and belongs to one shipped experiment: experiment=rotation size=small."
        )
    suffix = "_small" * (sizes[-1] == "small")
    return [one.removesuffix("_small") + suffix if one.startswith("experiment=") else one for one in rest]


def _value(key: str, value: str) -> str:
    is_path = PATH_KEY.search(key) is not None
    if value == "null" or ((not is_path or value.startswith(("'", '"'))) and _parses(value)):
        return value
    if is_path and (key.endswith("dir") or _exists(value)):
        # One path, whatever commas and brackets it holds.
        return _quoted(value, is_path)
    if value.startswith("[") and value.endswith("]"):
        return f"[{_items(value[1:-1], is_path)}]"
    return _items(value, is_path)


def _items(text: str, is_path: bool) -> str:
    items = [item.strip() for item in LIST_ITEM.findall(text) if item.strip()]
    return ",".join(item if item[0] in "'\"" or item == "null" else _quoted(item, is_path) for item in items)


def _quoted(text: str, is_path: bool) -> str:
    if is_path and text.startswith("~/"):
        text = str(Path(text).expanduser())
    return QuotedString(text, Quote.single).with_quotes()


def _exists(text: str) -> bool:
    try:
        return bool(text) and Path(text).expanduser().exists()
    except OSError, RuntimeError:  # Too long for a path, or an unknown ~user.
        return False


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return False
    return True
