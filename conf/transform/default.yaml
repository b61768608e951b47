rotation_max: 22.5
scale_min: 0.25
scale_max: 0.35
