defaults: [saliuitl, _self_]

name: saliuitl_50
thresholds: 50
recovery: {thresholds: 50}
