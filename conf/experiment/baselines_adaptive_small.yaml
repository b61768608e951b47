# @package _global_
defaults:
  - baselines_adaptive
  - _self_

attack: {steps: 600, batch_size: 2}
test: {images: 32}
tuning: {images: 32}
hydra:
  sweeper:
    params:
      seed: 0,1,2
      attack.stealth: 0,0.1,0.5
      defense: nutnet,pad_region,jedi,themis,objectseeker,fns
