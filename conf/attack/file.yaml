_target_: patchsweep.attacks.file.FileAttack
name: file
path: null
# Unset, it is square, unless the file is one of this program's circles.
shape: null
