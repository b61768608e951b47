_target_: patchsweep.victims.hf_classifier.HfClassifier
# A name on the hub, or a folder that save_pretrained wrote.
name: google/vit-base-patch16-224
class_names: null
min_accuracy: null
# Unset, these come from the model's image processor.
input_size: null
crop_pct: null
interpolation: null
mean: null
std: null
