_target_: my_parts.Checkerboard
name: checkerboard
squares: 8
