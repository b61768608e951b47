defaults: [single, _self_]

name: triangle
