_target_: patchsweep.attacks.hiding.HidingAttack
name: hiding
# true is the weaker attack of Thys et al., which lowers the objectness alone and does not zoom its training images.
published: false
shape: square
# Resolution in pixels. Unset, it is about a patch's side on a typical box.
size: null
# A number, or auto: rounds that double the fit until success on validation images stops rising, up to max_steps.
steps: auto
max_steps: 6400
batch_size: 2
optimizer: adam
# Unset, it is 0.1, or 0.05 for the published attack.
learning_rate: null
momentum: 0.9
# The loss's logits are divided by this.
temperature: 1
# Thys et al.'s weights of the total variation and of the distance to printable colours.
tv_weight: 2.5
nps_weight: 0.01
# Your printer's colours, as [[r,g,b],...] in [0, 1]. Empty, they are 27 muted ones.
palette: []
# Random contrast, brightness and noise while training, for a patch that will be printed.
jitter: false
# Your own loss, as module:function, from (proposals, boxes to hide) to one value an image. It is minimised.
loss: null
# The models to train on together, in place of the victim, which is then only tested.
surrogates: []
