# @package _global_
# Figure 4: train on angles within a range at one scale, test around the circle.
defaults:
  - /size/paper@_global_
  - _self_
  - override /test: rotation

transform: {scale_min: 0.3, scale_max: 0.3}
hydra:
  sweeper:
    params:
      transform.rotation_max: 0,36,72,108,144,180
