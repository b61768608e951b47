# @package _global_
# Does Saliuitl hold across rotation and scale? The patch is trained for every angle, so that each has attacks to undo.
defaults:
  - /size/paper@_global_
  - _self_
  - override /defense: saliuitl_fixed

# The paper's protocol has no attacker who knows each defense.
aware: false
target: {sample: 10}
attack: {shape: square}
transform: {rotation_max: 180, scale_min: 0.25, scale_max: 0.4}
test:
  rotation: [0, 22.5, 45, 90, 135, 180]
  scale: [0.1, 0.2, 0.3, 0.4, 0.5]
