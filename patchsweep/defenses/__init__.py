"""What stands between a patched image and the victim."""
