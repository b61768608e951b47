# @package _global_
# The ImageNet rows of the Saliuitl paper's Table 1.
defaults:
  - override /victim: resnet50
  - override /attack: per_image
  - override /defense: saliuitl_fixed

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 500}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scenario: single,double,quadruple,triangle
