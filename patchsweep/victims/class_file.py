"""Class lists in the forms that people keep them: a name a line, with or without ids, or JSON and YAML."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from patchsweep.errors import InputError
from patchsweep.runtime.files import read_text

MOST_BYTES = 10_000_000
NUMBERED_LINE = re.compile(r"(\d+)\s*[\s:,;.]\s*(\S.*)")
AFTER_ID = re.compile(r"(?<=^n\d{8})[\s:,;]+")
# For each output, its names with the one to display first. An output without a name has none.
Aliases = list[list[str]]


def read_class_file(path: Path, count: int) -> Aliases:
    text = read_text(path, "victim.class_names", MOST_BYTES)
    if (damaged := text.find("\ufffd")) >= 0:
        line = text.count("\n", 0, damaged) + 1
        raise InputError(f"victim.class_names={path}, line {line}, is not UTF-8 text. Save the file as UTF-8.")
    try:
        is_structured = path.suffix.lower() in (".json", ".yaml", ".yml") or text.lstrip().startswith(("{", "["))
        listed = _from_structure(text.expandtabs(1)) if is_structured else _from_lines(text, count)
        return aliases_from(listed, count)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"victim.class_names={path}, line {line}: {error.problem}. Mend the file.") from error
    except (InputError, yaml.YAMLError) as error:
        raise InputError(f"victim.class_names={path} {error}") from error


def aliases_from(listed: Any, count: int) -> Aliases:
    """Read a list of names, a mapping from indices to names or back, or either under `names` or `id2label`."""
    if isinstance(listed, Mapping):
        listed = next((listed[k] for k in ("names", "id2label", "classes") if _is_collection(listed.get(k))), listed)
    if isinstance(listed, Mapping):
        listed = _from_mapping(listed, count)
    if not isinstance(listed, list | tuple):
        raise InputError("holds no list of classes. Give one name a line, in the order of the outputs.")
    if len(listed) != count:
        raise InputError(
            f"has {len(listed)} names, and the victim has {count} classes. Give one for each output, and no header."
        )
    return [_names(entry) for entry in listed]


def _is_collection(value: object) -> bool:
    return isinstance(value, Mapping | list)


def _from_structure(text: str) -> Any:
    # This loader leaves every value as text, so that a class may be called no or 007.
    listed = yaml.load(text, yaml.CBaseLoader)
    is_all_digits = isinstance(listed, dict) and all(str(part).isdecimal() for pair in listed.items() for part in pair)
    return yaml.safe_load(text) if is_all_digits else listed


def _from_lines(text: str, count: int) -> list:
    lines = [line.strip() for line in text.splitlines()]
    names = [line for line in lines if line]
    matches = [match for line in names if (match := NUMBERED_LINE.fullmatch(line))]
    numbers = [int(match[1]) for match in matches]
    # Names such as "20 km/h" also start with a number, but do not count up.
    if names and sorted(numbers) in ([*range(len(names))], [*range(1, len(names) + 1)]):
        # In a listing of folders, the numbers are part of the names.
        if numbers != sorted(numbers) and names != sorted(names):
            raise InputError("numbers its lines in another order than they stand. Sort them as the outputs are.")
        return [[match[2], match[0]] if numbers == [*range(len(names))] else [match[0], match[2]] for match in matches]
    # An empty line stands for an output without a name, unless the names alone already cover the outputs.
    has_gaps = 0 < len(names) < count <= len(lines) and not any(lines[count:])
    return lines[:count] if has_gaps else names


def _from_mapping(listed: Mapping, count: int) -> list:
    if all(str(key).isdecimal() for key in listed) and not _is_class_to_idx(listed):
        entries = {int(key): value for key, value in listed.items()}
    elif all(str(value).isdecimal() for value in listed.values()):
        entries = {int(value): str(key) for key, value in listed.items()}
    elif all(re.fullmatch(r"n\d{8}", str(key)) for key in listed):
        return [[key, value] for key, value in listed.items()]
    else:
        raise InputError("maps no indices to names. Give one name a line, in the order of the outputs.")
    if sorted(entries) == [*range(1, count + 1)]:
        return [entries[number] for number in sorted(entries)]
    if max(entries, default=count) >= count:
        raise InputError(f"numbers its classes beyond the victim's, which run from 0 to {count - 1}. Check the file.")
    return [entries.get(index, "") for index in range(count)]


def _is_class_to_idx(listed: Mapping) -> bool:
    """For folders that are named by numbers, only the types tell torchvision's mapping from its inverse."""
    return all(isinstance(key, str) and isinstance(value, int) for key, value in listed.items())


def _names(entry: Any) -> list[str]:
    if isinstance(entry, Mapping):
        entry = [value for value in entry.values() if isinstance(value, str)]
    parts = [str(part).strip() for part in (entry if isinstance(entry, list | tuple) else [entry])]
    parts = [piece for part in parts for piece in AFTER_ID.split(part, 1)]
    # A WordNet id is displayed only if there is no name.
    return sorted(filter(None, parts), key=lambda part: re.fullmatch(r"n\d{8}", part) is not None)
