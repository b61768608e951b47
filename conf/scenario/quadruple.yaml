defaults: [single, _self_]

name: quadruple
