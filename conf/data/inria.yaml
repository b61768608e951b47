defaults: [folder, _self_]

_target_: patchsweep.data.detection.InriaData
name: inria
labels: false
