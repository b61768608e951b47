defaults: [pad, _self_]

name: pad_region
segmenter: null
