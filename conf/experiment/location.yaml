# @package _global_
# Figure 8: train and test at the most salient, a random and the least salient place.
defaults:
  - /size/paper@_global_
  - _self_
  - override /test: location

hydra:
  sweeper:
    params:
      location: max_saliency,random,min_saliency
