defaults: [eot, _self_]

_target_: patchsweep.attacks.translucent.TranslucentAttack
name: translucent
shape: square
# The mean opacity to reach. Unset, gamma follows the schedule.
obtrusiveness: null
schedule:
  gammas: [40, 30, 25, 20]
  threshold: 0.1
  patience: 5
# The opaque control's steps. Unset, they follow steps.
control_steps: null
