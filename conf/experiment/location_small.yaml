# @package _global_
defaults:
  - location
  - size/small@_global_
  - _self_

# Two classes a group, so that each has a spread.
target: {sample: 6}
trainer: {bank_size: 6}
test: {images: 128}
