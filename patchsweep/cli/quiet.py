"""Keeping the libraries' advice, which users cannot act on here, out of the terminal."""

import logging
import warnings

from PIL import Image
from pytorch_lightning.utilities.warnings import PossibleUserWarning


def quieten_libraries() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")
    # Such an image is refused with a message of ours.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
