"""Image sets and their splits."""
