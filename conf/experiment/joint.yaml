# @package _global_
# Ranges of angle and scale together, tested on their product.
defaults:
  - /size/paper@_global_
  - _self_
  - override /test: joint

transform: {scale_max: 0.5}
attack: {size: 112}
hydra:
  sweeper:
    params:
      transform.rotation_max: 0,72,180
      transform.scale_min: 0.05,0.2,0.4
