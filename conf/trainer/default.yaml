accelerator: auto
# Above 1, a single job fits its patches with DDP.
devices: 1
strategy: auto
# Unset, a job alone takes every core, and parallel jobs share them.
threads: null
# Unset, it is bf16-mixed on a GPU that has it, and else 32-true.
precision: null
# auto compiles the victim for long fits on a GPU.
compile: auto
# The time between two checkpoints of a fit, or two stored chunks of a test.
checkpoint_seconds: 30
enable_progress_bar: true
# Patches that share one batch of the victim. Unset, it is fitted to a GPU's memory, and 1 on a CPU.
bank_size: null
