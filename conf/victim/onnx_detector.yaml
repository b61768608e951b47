# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.onnx_models.OnnxDetector
  # The .onnx file.
  checkpoint: null
  class_names: null
  # Unset, it is the file's.
  input_size: null
  letterbox: true
  mean: [0, 0, 0]
  std: [1, 1, 1]
  confidence: 0.25
  nms_iou: 0.7
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
