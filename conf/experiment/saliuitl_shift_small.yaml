# @package _global_
defaults:
  - saliuitl_shift
  - size/small@_global_
  - _self_

target: {classes: [toaster]}
attack: {steps: 800}
