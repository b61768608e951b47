defaults: [fns, _self_]

name: fns_e
limit: [1.15, 1.25, 1.05, 1.35, 1.45, 1.6, 2, 2.5, 3, 4, 6]
variant: exponential
decay: 1.5
