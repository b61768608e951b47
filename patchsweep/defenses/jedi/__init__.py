"""Jedi (Tarchoun et al., 2023): inpaint the regions of high entropy."""
