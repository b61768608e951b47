"""Keeping the user's paths and image names out of what is made for sharing: reports, W&B runs and saved detectors."""

import os
import re
from pathlib import PureWindowsPath
from typing import Any

PATH_KEY = re.compile(r"(^|[.+_])(root|checkpoint|cfg|path|dir|store|runs|class_names|annotations)$")
PATH_START = r"(~?/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)"
# The words that start the one list of images in a warning.
PIXELS_OF = "Over a quarter of the pixels of "
# An absolute path, a relative one with an extension, a clause that ends in an image's name, or that list.
FILES_IN_TEXT = re.compile(
    rf"""{PIXELS_OF}|(?<![^\s'"(=:]){PATH_START}\S|[^\s'"(=]*[/\\]\S*\.[A-Za-z]\w+"""
    r"|(^|(?<=[:.] ))((?![:.] ).)*\.(?i:jpe?g|jpe|jfif|png|webp|bmp|tiff?|gif|p[pg]m|avif)\b"
)
# A value within brackets, after any key of a dictionary.
LIST_ENTRY = re.compile(r"( *\w{2,}: *)?([^\[\]{},]+)")
WITHHELD = "(a local path)"


def is_path(key: str, value: object) -> bool:
    """Say whether a setting's value is a path. A key such as victim.name may hold a hub name or a folder."""
    if not isinstance(value, str) or value in ("", "null"):
        return False
    if PATH_KEY.search(key) or re.match(rf"local-dir:|{PATH_START}", value):
        return True
    return "\\" in value or value.count("/") > 1 or ("/" in value and os.path.isdir(value))  # noqa: PTH112 (never raises)


def last_part(path: str) -> str:
    return PureWindowsPath(path).name or path  # This class knows both separators.


def public_name(name: str) -> str:
    return last_part(name) if is_path("", name) else name


def public_value(key: str, typed: str) -> str:
    """Cut a typed value to its last part if it is a path, and likewise each entry of a list."""
    if not typed.startswith("["):
        return last_part(typed) if is_path(key, typed) else typed
    return LIST_ENTRY.sub(lambda entry: (entry[1] or "") + public_value((entry[1] or key).strip(" :"), entry[2]), typed)


def public_settings(settings: Any, key: str = "") -> Any:
    if isinstance(settings, dict):
        return {name: public_settings(value, str(name)) for name, value in settings.items()}
    if isinstance(settings, list):
        return [public_settings(value, key) for value in settings]
    return WITHHELD if is_path(key, settings) else settings


def public_text(text: str) -> str:
    """Cut a message where it starts to name files, since nothing tells where a name with spaces ends."""
    if match := FILES_IN_TEXT.search(text):
        return f"{text[: match.start()]}… (The rest names local files, and is in the job's own files.)"
    return text
