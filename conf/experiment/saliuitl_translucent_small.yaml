# @package _global_
defaults:
  - saliuitl_translucent
  - size/small@_global_
  - _self_

target: {classes: [toaster]}
hydra:
  sweeper:
    params:
      attack.obtrusiveness: 0.1,0.2,0.4,0.8
