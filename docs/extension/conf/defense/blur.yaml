_target_: my_parts.Blur
name: blur
sigma: [1, 0.5, 2, 4]
