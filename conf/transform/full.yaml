rotation_max: 180
scale_min: 0.05
scale_max: 0.5
