# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.hf_detector.DetrVictim
  name: facebook/detr-resnet-50
  # Unset, they are the model's id2label.
  class_names: null
  input_size: 640
  # false stretches images to that size.
  letterbox: true
  # DETR's scores run high, and it is trained to need no suppression.
  confidence: 0.9
  nms_iou: 1
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
