defaults: [themis, _self_]

name: themis_50
area_factor: 0.5
