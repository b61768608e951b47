defaults: [voc, _self_]

# data.root is the data set's YAML file, or its folder.
_target_: patchsweep.data.yolo.YoloData
name: yolo
# As Ultralytics reads them.
boxes_drawn_on: upright
