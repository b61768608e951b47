# @package _global_
# The hiding patch by training range, over the rotation and scale grids.
defaults:
  - override /victim: darknet

attack: {steps: 10000, batch_size: 8, published: true}
# The paper takes the victim's clean boxes as the truth.
data: {labels: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      transform.rotation_max: 0,20,180
