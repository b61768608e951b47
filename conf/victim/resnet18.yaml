_target_: patchsweep.victims.timm_victim.TimmVictim
name: resnet18.tv_in1k
checkpoint: null
# The entry of the checkpoint to load, such as state_dict. Unset, it is the averaged (EMA) weights, or the only ones.
checkpoint_key: null
class_names: null
# A labelled run is refused under this clean accuracy. Unset, it is a third of the way from chance to 1.
min_accuracy: null
# Unset, these come from the weights' own configuration.
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
