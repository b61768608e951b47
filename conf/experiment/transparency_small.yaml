# @package _global_
defaults:
  - transparency
  - size/small@_global_
  - _self_

attack: {control_steps: null}
test: {images: 128}
