defaults:
  - _self_
  - data: sample
  - attack: eot
  - scenario: auto
  - defense: none
  - transform: default
  - location: random
  - target: auto
  - test: default
  # After the groups whose defaults a detector changes.
  - victim: resnet18
  - trainer: default
  - logger: wandb
  - program
  - task: evaluate
  - experiment: null

seed: 0
# A defended job also makes its attack against the defense.
aware: true
store: outputs/store
# A sweep runs a job with more targets than this in parts. Unset, it is 25 where jobs run in parallel.
targets_per_job: null
tuning:
  # At most this many validation images are attacked, to tune a defense's hyperparameter.
  images: 32
report:
  runs: []
