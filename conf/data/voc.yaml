defaults: [folder, _self_]

_target_: patchsweep.data.detection.VocData
name: voc
labels: false
