# @package _global_
defaults:
  - saliuitl_cifar10
  - _self_

attack: {steps: 100}
test: {images: 48}
trainer: {precision: auto}
