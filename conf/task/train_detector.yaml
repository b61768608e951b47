# @package _global_
defaults:
  - override /defense: saliuitl

task: train_detector
