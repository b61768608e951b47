_target_: patchsweep.attacks.per_image.PerImageAttack
name: per_image
# The side, in pixels, of a square with the patches' total area. Unset, it is 31 for every 224 of the image.
size: null
steps: 100
step_size: 0.05
