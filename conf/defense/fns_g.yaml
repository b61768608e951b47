defaults: [fns, _self_]

name: fns_g
limit: [1.13, 1.2, 1.05, 1.3, 1.4, 1.6, 2, 2.5, 3, 4, 6]
variant: gaussian
decay: 2
