# @package _global_
# Without Segment Anything and PatchCleanser, which would take most of the time.
defaults:
  - baselines
  - _self_

attack: {steps: 100}
test: {images: 40}
tuning: {images: 24}
trainer: {precision: auto}
hydra:
  sweeper:
    params:
      defense: saliuitl,nutnet,pad_region,jedi,themis,themis_50,fns,fns_e,fns_g
