_target_: patchsweep.attacks.eot.EotAttack
name: eot
shape: circle
# Resolution in pixels. Unset, it is the patch's side in the middle of the training scales.
size: null
steps: 400
batch_size: 2
optimizer: adam
learning_rate: 0.1
final_rate_fraction: 0.1
momentum: 0.9
