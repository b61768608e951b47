"""Keeping the libraries' advice, which users cannot act on here, out of the terminal."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import huggingface_hub.utils  # noqa: F401 (it sets its logger's level when it is imported)
from PIL import Image
from pytorch_lightning.utilities.warnings import PossibleUserWarning

LEVELS = {"pytorch_lightning": logging.WARNING, "lightning_fabric": logging.WARNING, "huggingface_hub": logging.ERROR}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Quieten them for the length of a Python call, and put the caller's settings back."""
    with warnings.catch_warnings(), ExitStack() as stack:
        for logger in map(logging.getLogger, LEVELS):
            stack.callback(logger.setLevel, logger.level)
        quieten_libraries()
        yield


def quieten_libraries() -> None:
    for name, level in LEVELS.items():
        logging.getLogger(name).setLevel(level)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")
    # DDP: the first is needed before PyTorch 2.14, and the second is about the stride of a bank of one.
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    # Such an image is refused with a message of ours.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
