"""Sweeps of adversarial patches against image models."""

from patchsweep.api import ensemble_attributes, fit_defense, load_defense, load_patch, read_sweep

__all__ = ["ensemble_attributes", "fit_defense", "load_defense", "load_patch", "read_sweep"]
