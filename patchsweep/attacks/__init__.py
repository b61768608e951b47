"""Ways to obtain patches."""
