defaults: [themis, _self_]

name: themis_50
size_factor: 0.5
