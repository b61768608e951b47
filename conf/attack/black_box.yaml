_target_: patchsweep.attacks.black_box.BlackBoxAttack
name: black_box
# The side, in pixels, of a square with the patches' total area. Unset, it is 31 for every 224 of the image.
size: null
# The most that one image gets.
queries: 2000
