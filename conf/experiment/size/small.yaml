# @package _global_
defaults:
  - override /victim: resnet18

target: {sample: 5}
attack: {steps: 400, batch_size: 2}
test: {images: 64}
trainer: {precision: auto, bank_size: 5}
