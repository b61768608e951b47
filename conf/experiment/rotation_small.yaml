# @package _global_
defaults:
  - rotation
  - size/small@_global_
  - _self_

test: {images: 48}
hydra:
  sweeper:
    params:
      transform.rotation_max: 0,36,108,180
