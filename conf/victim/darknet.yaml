# @package _global_
defaults:
  - _self_
  - override /attack: hiding
  - override /transform: on_boxes

victim:
  _target_: patchsweep.victims.darknet.source.DarknetVictim
  cfg: null
  # The .weights file.
  checkpoint: null
  # A .names file. Unset, 80 classes are COCO's.
  class_names: null
  # Unset, it is the .cfg's.
  input_size: null
  # false stretches images to that size. Unset, they are letterboxed, unless the .cfg says letter_box=0.
  letterbox: null
  # A box needs a score above this, and gives way to a better one of its class that overlaps it by more than this.
  confidence: 0.4
  nms_iou: 0.4
  # A run on annotated images is refused if fewer of the victim's boxes agree with them. Unset, it is a fifth.
  min_accuracy: null
