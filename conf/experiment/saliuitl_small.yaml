# @package _global_
defaults:
  - saliuitl
  - _self_
  - override /victim: resnet18

attack: {steps: 100}
test: {images: 32}
trainer: {precision: auto}
