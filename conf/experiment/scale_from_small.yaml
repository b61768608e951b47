# @package _global_
defaults:
  - scale_from
  - size/small@_global_
  - _self_

test:
  scale: [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5]
hydra:
  sweeper:
    params:
      transform.scale_min: 0.05,0.2,0.4
