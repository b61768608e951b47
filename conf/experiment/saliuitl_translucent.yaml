# @package _global_
# Does Saliuitl hold against translucent patches as their obtrusiveness falls?
defaults:
  - obtrusiveness
  - _self_
  - override /defense: saliuitl_fixed

# The paper's protocol has no attacker who knows each defense.
aware: false
target: {sample: 10}
