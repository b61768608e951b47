# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.hf_detector.HfDetector
  # A name on the hub, or a folder that save_pretrained wrote.
  name: null
  class_names: null
  # Unset, these come from the model's image processor. letterbox=false stretches images to the size.
  input_size: null
  letterbox: null
  mean: null
  std: null
  # These models are trained to need no suppression.
  confidence: 0.5
  nms_iou: 1
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
