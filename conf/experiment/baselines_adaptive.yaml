# @package _global_
# The Saliuitl paper's Figure 4(c).
defaults:
  - override /victim: darknet
  - override /attack: adaptive
  - override /test: as_trained

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 10000, batch_size: 8, published: true}
test: {controls: false, timed: 0}
tuning: {images: 100}
# The paper takes the victim's clean boxes as the truth.
data: {labels: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      attack.stealth: 0,0.0001,0.001,0.01,0.1,0.5,0.95
      defense: nutnet,pad,jedi,themis,objectseeker,fns
