# @package _global_
# The ImageNet rows of the Saliuitl paper's Table 1, for every defense.
defaults:
  - override /victim: resnet50
  - override /attack: per_image

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 500}
test: {controls: false}
tuning: {images: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scenario: single,double,quadruple,triangle
      defense: saliuitl,nutnet,pad,jedi,themis,themis_50,patchcleanser,fns,fns_e,fns_g
