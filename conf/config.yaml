defaults:
  - _self_
  - data: sample
  - victim: resnet18
  - attack: eot
  - scenario: single
  - defense: none
  - transform: default
  - location: random
  - target: auto
  - test: default
  - trainer: default
  - logger: wandb
  - program
  - task: evaluate
  - experiment: null

seed: 0
store: outputs/store
report:
  runs: []
