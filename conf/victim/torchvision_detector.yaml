# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.torchvision_detectors.TorchvisionDetector
  name: fasterrcnn_resnet50_fpn
  weights: DEFAULT
  checkpoint: null
  checkpoint_key: null
  class_names: null
  # Unset, SSD's images are stretched to its size, and others are letterboxed into a square of the model's min_size.
  input_size: null
  letterbox: null
  confidence: 0.5
  nms_iou: 0.5
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
