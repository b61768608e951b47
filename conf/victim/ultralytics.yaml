# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.ultralytics_yolo.UltralyticsVictim
  # The .pt file.
  checkpoint: null
  class_names: null
  # Unset, it is the size that the model was trained at.
  input_size: null
  letterbox: true
  # true takes the head that needs no suppression, which YOLOv10 and YOLO26 have.
  end2end: false
  # Ultralytics' own defaults.
  confidence: 0.25
  nms_iou: 0.7
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
