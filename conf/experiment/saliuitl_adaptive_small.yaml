# @package _global_
defaults:
  - saliuitl_adaptive
  - _self_

attack: {steps: 600, batch_size: 2}
test: {images: 32}
hydra:
  sweeper:
    params:
      seed: 0,1,2
