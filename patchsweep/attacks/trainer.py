"""The `trainer` group: where and how Lightning runs a fit."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from patchsweep.errors import InputError
from patchsweep.schema import Schema

GPU_BANK_SIZE = 32


class TrainerSettings(Schema):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: Literal[1]
    precision: Literal["32-true", "32", 32, "bf16-mixed", "auto"]
    checkpoint_seconds: Annotated[float, Field(ge=0)]
    enable_progress_bar: bool
    bank_size: PositiveInt | None

    @model_validator(mode="after")
    def _check_device(self) -> Self:
        if self.accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
            raise InputError(f"trainer.accelerator={self.accelerator}, but PyTorch sees no CUDA device. Use cpu.")
        return self

    @property
    def device(self) -> str:
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    @property
    def arithmetic(self) -> Literal["32-true", "bf16-mixed"]:
        is_mixed = self.precision == "bf16-mixed" or (self.precision == "auto" and self._has_bfloat16())
        return "bf16-mixed" if is_mixed else "32-true"

    def _has_bfloat16(self) -> bool:
        if self.device == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()

    @property
    def patches_per_bank(self) -> int:
        # A CPU gains little from a larger batch, and one patch alone is the same to the bit whatever else is fitted.
        return self.bank_size or (GPU_BANK_SIZE if self.device == "cuda" else 1)

    def build(self, callbacks: list[Callback]) -> Trainer:
        return Trainer(
            accelerator=self.device,
            devices=self.devices,
            precision=self.arithmetic,
            max_epochs=1,
            callbacks=callbacks,
            # The callbacks bring checkpoints, and one progress bar that spans all of a job's banks.
            barebones=True,
            # Without this, Lightning takes over the tasks of an enclosing Slurm job.
            plugins=[LightningEnvironment()],
        )
