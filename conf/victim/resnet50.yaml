defaults: [resnet18, _self_]

name: resnet50.tv_in1k
