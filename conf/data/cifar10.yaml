defaults: [folder, _self_]

_target_: patchsweep.data.cifar.Cifar10Data
name: cifar10
root: outputs/datasets
