defaults: [single, _self_]

name: double
