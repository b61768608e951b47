# @package _global_
defaults:
  - baselines_boxes
  - _self_

attack: {steps: 1500, batch_size: 2}
scenario: {any_class: false}
test: {images: 100}
tuning: {images: 32}
hydra:
  sweeper:
    params:
      defense: saliuitl,nutnet,pad_region,jedi,themis,themis_50,objectseeker,fns,fns_e,fns_g
