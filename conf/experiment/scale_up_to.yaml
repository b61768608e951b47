# @package _global_
# Figure 3: train on scales from 0.05 to s, test on all.
defaults:
  - /size/paper@_global_
  - _self_
  - override /test: scale

transform: {rotation_max: 0, scale_min: 0.05, scale_max: 0.5}
# One resolution for all, so that only the range differs between jobs.
attack: {size: 112}
test:
  base: {rotation_max: 0}
hydra:
  sweeper:
    params:
      transform.scale_max: 0.05,0.1,0.2,0.3,0.4,0.5
