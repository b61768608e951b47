_target_: patchsweep.defenses.preprocessing.FunctionDefense
name: function
# As in my_module:blur. It maps (N, 3, H, W) images in [0, 1] to images.
function: null
