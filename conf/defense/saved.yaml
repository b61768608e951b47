_target_: patchsweep.defenses.saved.SavedDefense
name: saved
# The defense.safetensors or detector.safetensors of a run, or a file that Python's `save` wrote.
path: null
