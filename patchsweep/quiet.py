"""Keeping the libraries' advice, which users cannot act on here, out of the terminal."""

import logging
import warnings

from huggingface_hub import logging as hub_logging
from PIL import Image
from pytorch_lightning.utilities.warnings import PossibleUserWarning


def quieten_libraries() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    hub_logging.set_verbosity_error()
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")
    # DDP: the first is needed before PyTorch 2.14, and the second is about the stride of a bank of one.
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    # Such an image is refused with a message of ours.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
