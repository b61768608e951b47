_target_: patchsweep.victims.torchvision_models.TorchvisionClassifier
name: resnet50
# The published weights. With a checkpoint, they give only the preprocessing.
weights: DEFAULT
checkpoint: null
checkpoint_key: null
class_names: null
min_accuracy: null
# Unset, these come with the weights.
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
