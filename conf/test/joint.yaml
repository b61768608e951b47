defaults: [default, _self_]

joint: true
