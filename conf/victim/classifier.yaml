_target_: patchsweep.victims.factory.FactoryClassifier
# As in my_module:build. It takes no arguments, and makes a torch.nn.Module.
factory: null
class_names: null
min_accuracy: null
# The size has to be set. Without a mean and a std, the model gets images in [0, 1].
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
