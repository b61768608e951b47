"""Hydra configs, installed as `patchsweep.conf`."""
