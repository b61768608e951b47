# @package _global_
defaults:
  - hiding
  - _self_

attack: {steps: 600, batch_size: 2}
test: {images: 32}
