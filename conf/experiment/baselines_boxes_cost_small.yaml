# @package _global_
defaults:
  - baselines_boxes_cost
  - _self_

attack: {steps: 1500, batch_size: 2}
test: {images: 10, timed: 8}
tuning: {images: 32}
hydra:
  sweeper:
    params:
      defense: saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,jedi,themis,fns,objectseeker
