_target_: patchsweep.defenses.fns.Fns
name: fns
# Tuned. Feature vectors over this many times the mean norm are shrunk.
limit: [1.1, 1.2, 1.0, 1.3, 1.4, 1.6, 2, 2.5, 3, 4, 6]
variant: clip
# The base of the exponential and the gaussian variant's fall.
decay: 1
# The layers that it follows. Empty, they are the residual blocks.
layers: []
