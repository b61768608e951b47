# @package _global_
defaults:
  - baselines_small
  - _self_
  - override /data: cifar10

attack: {size: 31}
data: {max_images: 1000}
test: {images: 48}
