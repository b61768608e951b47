_target_: patchsweep.defenses.nutnet.defense.NutNet
name: nutnet
# Tuned. A pixel turns grey when its block's mean squared error exceeds this, and its own error the next key.
block_error: [0.125, 0.16, 0.09, 0.2, 0.06, 0.3, 0.04, 0.4, 0.6, 0.8]
pixel_error: 0.2
# The side of a block: 13, 26 or 52.
block: 13
training:
  images: 600
  steps: 600
  batch_size: 200
  learning_rate: 0.005
  noise: gaussian
