_target_: patchsweep.defenses.saliuitl.defense.Saliuitl
name: saliuitl
# A saved detector.safetensors, in place of training one.
path: null
# The layer that gives the feature map. Unset, it is the first max-pool, or a saved detector's own.
layer: null
# The share of clean images that may be flagged. Unset, it is tuned from 0.01 to 0.5, or is a saved detector's own.
false_alarm_rate: null
# The ensemble's size, and what the detector reads of it.
thresholds: 20
attributes: [active_cells, clusters, distance_mean, distance_std]
# DBSCAN's, for detection and recovery.
eps: 1
min_samples: 4
# Unset, these are a saved detector's own, or else 20, clustered, biharmonic and 2.
recovery:
  thresholds: null
  cells: null
  fill: null
  # The masks in a row that must give the same new label. The paper stops at 1.
  agreeing: null
training:
  # The detector's own attacks: this many of each scenario, with size and steps as in attack=per_image.
  scenarios: [single, double, quadruple, triangle]
  attacks: 8
  size: null
  steps: 100
  # Pairs of a clean and a patched image.
  samples: 4000
  epochs: 100
  patience: 6
  batch_size: 64
  learning_rate: 1.0e-4
