"""Saliuitl (CVPR 2025). docs/saliuitl.md describes it."""
