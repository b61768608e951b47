# @package _global_
defaults:
  - location
  - size/small@_global_
  - _self_

test: {images: 128}
