"""Patches, the axes along which they vary, and their rendering. The conventions are in docs/method.md."""
