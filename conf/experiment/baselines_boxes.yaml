# @package _global_
# The INRIA or the VOC rows of the Saliuitl paper's Tables 1 and 2, for every defense.
defaults:
  - override /victim: darknet
  - override /test: as_trained

# The paper's protocol has no attacker who knows each defense.
aware: false
attack: {steps: 10000, batch_size: 8, published: true}
scenario: {any_class: true}
test: {controls: false, images: 5000}
tuning: {images: 100}
# The paper takes the victim's clean boxes as the truth.
data: {labels: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scenario: single,double,triangle,multi_object
      defense: saliuitl,nutnet,pad,jedi,themis,themis_50,objectseeker,fns,fns_e,fns_g
