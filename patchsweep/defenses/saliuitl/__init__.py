"""Saliuitl (Byrd Victorica, Dán and Sandberg, CVPR 2025). docs/saliuitl.md describes it."""
