# @package _global_
# The Saliuitl paper's Figure 4(a) on a classifier.
defaults:
  - override /victim: resnet50
  - override /attack: per_image

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 500}
test: {controls: false, images: 128, timed: 100}
tuning: {images: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense: saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,pad,jedi,themis,fns,patchcleanser
