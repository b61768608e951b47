# @package _global_
# Figures 5 to 7: translucent patches under the paper's schedule, against opaque ones with fewer steps.
defaults:
  - /size/paper@_global_
  - _self_
  - override /attack: translucent
  - override /test: as_trained

transform: {rotation_max: 0, scale_min: 0.4, scale_max: 0.5}
attack: {steps: 1200, control_steps: 500}
