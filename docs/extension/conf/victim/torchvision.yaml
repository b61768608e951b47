_target_: my_parts.TorchvisionVictim
name: squeezenet1_1
checkpoint: null
