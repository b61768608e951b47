"""A victim's forward pass under torch.compile."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchsweep.errors import first_line
from patchsweep.victims.prepare import tensors_of

log = logging.getLogger(__name__)


class Compiled:
    """Compiling is on by default on a GPU, so a model or a machine that cannot do it must still get its patch."""

    def __init__(self, forward: Callable[[Tensor], Any], mode: str) -> None:
        self.forward, self.mode = forward, mode
        self._run: Callable[[Tensor], Any] | None = None

    def __call__(self, images: Tensor) -> Any:
        self._run = self._run or self._tried(images)
        return self._run(images)

    def _tried(self, images: Tensor) -> Callable[[Tensor], Any]:
        """Run a forward and a backward pass, since the latter is compiled only on its first use."""
        compiled = torch.compile(self.forward, mode=self.mode, dynamic=False)
        try:
            trial = images.detach().requires_grad_()
            torch.autograd.grad(tensors_of(compiled(trial))[-1].sum(), trial)
        except Exception as error:  # The compiler's stages share no base class.
            log.warning("The victim runs uncompiled: %s", first_line(error))
            return self.forward
        return compiled
