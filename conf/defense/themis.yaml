_target_: patchsweep.defenses.themis.Themis
name: themis
# Tuned. A cell is important from this share of the feature map's maximum.
beta: [0.75, 0.65, 0.6, 0.55, 0.5, 0.45, 0.4]
# A window is occluded when more than this share of its cells is important.
theta: 0.85
# The largest patch's side in pixels. Unset, it is that of the job's attack.
patch_size: null
# The share of that patch's area that it assumes.
area_factor: 1
# The layer that gives the feature map. Unset, it is the first max-pool.
layer: null
# What is zeroed: the normalised input that a window sees, or its features.
occlude: input
