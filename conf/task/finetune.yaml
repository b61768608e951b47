# @package _global_
task: finetune
finetune:
  # head fits a new last layer. full then trains every weight, under the keys below.
  mode: head
  epochs: 10
  patience: 2
  batch_size: 16
  learning_rate: 3.0e-5
