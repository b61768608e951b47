defaults: [folder, _self_]

_target_: patchsweep.data.imagenet.ImagenetteData
name: imagenette
root: outputs/datasets
size: 320px
