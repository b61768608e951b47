# @package _global_
# The INRIA or the VOC rows of the Saliuitl paper's Tables 1 and 2.
defaults:
  - override /victim: darknet
  - override /defense: saliuitl_fixed
  - override /test: as_trained

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 10000, batch_size: 8, published: true}
scenario: {any_class: true}
test: {images: 5000}
# The paper takes the victim's clean boxes as the truth.
data: {labels: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scenario: single,double,triangle,multi_object
