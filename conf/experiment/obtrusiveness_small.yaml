# @package _global_
defaults:
  - obtrusiveness
  - size/small@_global_
  - _self_

test: {images: 128}
hydra:
  sweeper:
    params:
      attack.obtrusiveness: 0.1,0.2
