defaults: [slurm]

gres: null
mem_gb: 8
