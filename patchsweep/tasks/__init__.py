"""What each `task=` does."""
