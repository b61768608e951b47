"""Patches, placements and rendering. The conventions are in docs/method.md."""
