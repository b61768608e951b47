defaults: [saliuitl, _self_]

name: saliuitl_4
thresholds: 4
recovery: {thresholds: 4}
