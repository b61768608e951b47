_target_: patchsweep.attacks.worst_case.WorstCaseAttack
name: worst_case
# The side, in pixels, of a square with the patches' total area. Unset, it is 31 for every 224 of the image.
size: null
# The cascade's stages. Give it with any figure that you publish.
version: 1
