# @package _global_
defaults:
  - saliuitl_boxes
  - _self_

attack: {steps: 1500, batch_size: 2}
scenario: {any_class: false}
test: {images: 100}
