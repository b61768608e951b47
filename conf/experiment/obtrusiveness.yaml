# @package _global_
# Success against obtrusiveness as a curve, with controls that get as many steps.
defaults:
  - /size/paper@_global_
  - _self_
  - override /attack: translucent
  - override /test: as_trained

transform: {rotation_max: 0, scale_min: 0.4, scale_max: 0.5}
attack: {steps: 1200}
hydra:
  sweeper:
    params:
      attack.obtrusiveness: 0.05,0.1,0.2,0.3,0.5
