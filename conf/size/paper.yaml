# @package _global_
defaults:
  - override /victim: resnet50
  - override /target: sample100

attack: {steps: 500, batch_size: 4}
test: {images: 512}
hydra: {mode: MULTIRUN}
