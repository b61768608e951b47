defaults: [folder, _self_]

_target_: patchsweep.data.voc.VocData
name: voc
# true leaves out the objects whose class the victim lacks. Otherwise they stop the run.
skip_unknown_classes: false
# upright or stored: how the labelling tool showed a photograph that EXIF turns. Unset, its stated size has to tell.
boxes_drawn_on: null
