defaults: [folder, _self_]

_target_: patchsweep.data.imagenet.ImageNetData
name: imagenet
