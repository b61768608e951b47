accelerator: auto
devices: 1
precision: 32-true
enable_progress_bar: true
# Patches that share one batch of the victim.
bank_size: 8
# Processes that decode training images; 0 decodes them in the job's own.
workers: 0
