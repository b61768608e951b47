defaults: [single, _self_]

name: multi_object
