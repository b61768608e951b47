_target_: patchsweep.defenses.jedi.defense.Jedi
name: jedi
# Tuned. The constant in the entropy threshold; a higher one masks less.
tolerance: [1.5, 1, 2, 0.5, 2.5, 0, 3, -0.5, -1, -2]
# The autoencoder's outputs above this are masked. null skips the autoencoder.
cut: 0.33
training:
  steps: 2000
  batch_size: 64
  learning_rate: 0.003
