# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.detr.DetrVictim
  name: facebook/detr-resnet-50
  # Unset, they are the model's id2label.
  class_names: null
  input_size: 640
  # false stretches images to that size.
  letterbox: true
  # DETR's scores run high, and it is trained to need no suppression.
  confidence: 0.9
  nms_iou: 1
