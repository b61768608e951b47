# The attack chooses: toaster for a targeted patch, person on a detector.
classes: null
sample: null
