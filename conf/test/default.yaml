rotation: [-144, -108, -72, -36, 0, 36, 72, 108, 144, 180]
scale: [0.1, 0.2, 0.3, 0.4, 0.5]
location: []
joint: false
# The ranges of the axes that a cell leaves free. Unset, they are the training ones, or what a sweep's jobs share.
base:
  rotation_max: null
  scale_min: null
  scale_max: null
  location: null
images: 512
# Unset, it is 16, or without a defense what suits a GPU's memory.
batch_size: null
# Test grey and noise patches too.
controls: true
# Predict with quicker arithmetic first, and again in plain float32 wherever two classes come close.
screen: true
# The images on which a defense is timed.
timed: 8
