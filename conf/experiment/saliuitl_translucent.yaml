# @package _global_
# Does Saliuitl hold against translucent patches as their obtrusiveness falls?
defaults:
  - obtrusiveness
  - _self_
  - override /defense: saliuitl_fixed

target: {sample: 10}
