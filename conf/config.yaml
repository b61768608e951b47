defaults:
  - _self_
  - data: sample
  - victim: resnet18
  - attack: eot
  - defense: none
  - transform: default
  - location: random
  - target: auto
  - test: default
  - trainer: default
  - logger: wandb
  - program
  - experiment: null

task: evaluate
seed: 0
store: outputs/store
report:
  runs: []
