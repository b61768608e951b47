defaults: [folder, _self_]

_target_: patchsweep.data.inria.InriaData
name: inria
labels: false
