"""The test grid, per-image records and their statistics."""
