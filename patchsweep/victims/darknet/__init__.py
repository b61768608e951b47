"""Detectors in Darknet's format: a .cfg that lists the layers, and their .weights."""
