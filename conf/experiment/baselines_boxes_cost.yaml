# @package _global_
# Figure 4(a) on a detector.
defaults:
  - override /victim: darknet
  - override /test: as_trained

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 10000, batch_size: 8, published: true}
test: {controls: false, images: 128, timed: 100}
tuning: {images: 100}
# The paper takes the victim's clean boxes as the truth.
data: {labels: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense: saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,pad,jedi,themis,fns,objectseeker
