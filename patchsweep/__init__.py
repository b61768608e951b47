"""Sweeps of adversarial patches against image models."""

from patchsweep.api import load_patch, read_sweep

__all__ = ["load_patch", "read_sweep"]
