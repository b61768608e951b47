_target_: patchsweep.victims.timm_victim.TimmVictim
name: resnet18.tv_in1k
checkpoint: null
class_names: null
# Unset, these come from the weights' own configuration.
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
