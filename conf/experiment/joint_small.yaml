# @package _global_
defaults:
  - joint
  - size/small@_global_
  - _self_

test:
  images: 48
  rotation: [0, 90, 180]
  scale: [0.2, 0.3, 0.45]
hydra:
  sweeper:
    params:
      transform.rotation_max: 0,180
      transform.scale_min: 0.05,0.4
