defaults: [default, _self_]

rotation_max: 0
