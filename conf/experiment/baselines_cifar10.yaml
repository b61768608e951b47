# @package _global_
# The CIFAR-10 rows of Table 1. victim.checkpoint comes from task=finetune.
defaults:
  - baselines
  - _self_
  - override /data: cifar10

attack: {size: 31}
