# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.factory.OwnDetector
  # As in my_module:build. It takes no arguments, and makes a torch.nn.Module.
  factory: null
  class_names: null
  input_size: null
  # false stretches images to that size.
  letterbox: true
  mean: [0, 0, 0]
  std: [1, 1, 1]
  confidence: 0.4
  nms_iou: 0.4
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
