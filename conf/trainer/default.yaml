accelerator: auto
devices: 1
precision: 32-true
# The time between two checkpoints of a fit.
checkpoint_seconds: 30
enable_progress_bar: true
# Patches that share one batch of the victim. Unset, it is 32 on a GPU and 1 on a CPU.
bank_size: null
