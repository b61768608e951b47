"""Pages that are one file each, with their pictures inside."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from omegaconf import OmegaConf
from PIL import Image

from patchsweep.runtime import layout
from patchsweep.runtime.files import replacing
from patchsweep.runtime.privacy import public_settings, public_text


def write_html(template: str, folder: Path, **content: Any) -> Path:
    environment = Environment(loader=PackageLoader("patchsweep.report", ""), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"png": _png, "jpeg": _jpeg, "yaml": _yaml, "public": public_text}
    with replacing(folder / layout.PAGE) as partial:
        page = environment.get_template(template).render(**content)
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / layout.PAGE


def _yaml(settings: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(public_settings(settings))


def _png(path: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _jpeg(path: Path) -> str:
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
