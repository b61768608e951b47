# The attack chooses: toaster for a targeted patch.
classes: null
sample: null
