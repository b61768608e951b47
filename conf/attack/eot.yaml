_target_: patchsweep.attacks.eot.EotAttack
name: eot
shape: circle
# Resolution in pixels. Unset, it is the patch's side in the middle of the training scales.
size: null
# A number, or auto: rounds that double the fit until success on validation images stops rising, up to max_steps.
steps: auto
max_steps: 6400
batch_size: 2
optimizer: adam
# Unset, it is 0.1 for adam and 5.0 for sgd.
learning_rate: null
# Adam's first beta.
momentum: 0.5
# With adam, the logits are divided by this in the loss.
temperature: 3
# Your own loss, as module:function, from (logits, target classes) to one value an image. It is minimised.
loss: null
# The models to train on together, in place of the victim, which is then only tested.
surrogates: []
