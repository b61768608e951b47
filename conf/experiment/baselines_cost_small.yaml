# @package _global_
defaults:
  - baselines_cost
  - _self_

attack: {steps: 100}
test: {images: 10, timed: 8}
tuning: {images: 24}
trainer: {precision: auto}
hydra:
  sweeper:
    params:
      defense: saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,jedi,themis,fns,patchcleanser
