_target_: patchsweep.victims.onnx_models.OnnxClassifier
# The .onnx file.
checkpoint: null
class_names: null
min_accuracy: null
# Unset, the size is the file's, and the model gets images in [0, 1].
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
