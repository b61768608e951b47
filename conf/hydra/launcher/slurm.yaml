# One Slurm job with one GPU for each job of the sweep.
defaults: [submitit_slurm]

gres: gpu:1
cpus_per_task: 4
mem_gb: 24
# A job is requeued when it is pre-empted, and this many times when its time runs out.
timeout_min: 240
max_num_timeout: 10
additional_parameters: {requeue: true}
# In some versions of Slurm, srun would give the job one core of those it has.
setup: [export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK]
