defaults: [default, _self_]

rotation: []
scale: []
