"""Sweeps of adversarial patches against image models."""
