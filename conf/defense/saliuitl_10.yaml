defaults: [saliuitl, _self_]

name: saliuitl_10
thresholds: 10
recovery: {thresholds: 10}
