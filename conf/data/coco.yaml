defaults: [voc, _self_]

_target_: patchsweep.data.coco.CocoData
name: coco
# The JSON files of data.root and of data.test_root.
annotations: null
test_annotations: null
