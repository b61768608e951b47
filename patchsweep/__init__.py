"""Measure how image models stand up to adversarial patches, and which defense helps."""

from patchsweep.api import ensemble_attributes, evaluate, fit_defense, load_defense, load_patch, read_sweep

__all__ = ["ensemble_attributes", "evaluate", "fit_defense", "load_defense", "load_patch", "read_sweep"]
