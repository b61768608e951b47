# The Saliuitl paper's tests on detectors. A scale is the side over the box's diagonal.
rotation_max: 0
scale_min: 0.2
scale_max: 0.2
