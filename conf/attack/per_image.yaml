_target_: patchsweep.attacks.per_image.PerImageAttack
name: per_image
# The side, in pixels, of a square with the patches' total area. Unset, it is 31 for every 224 of the image.
size: null
steps: 100
step_size: 0.05
# Your own loss, as module:function, from (outputs, clean classes or boxes) to one value an image. It is minimised.
loss: null
