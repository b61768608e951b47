_target_: patchsweep.defenses.patchcleanser.PatchCleanser
name: patchcleanser
# Tuned. Masks along each axis; more are smaller, and cost more.
masks: [6, 4, 2]
# The largest patch's side in pixels. Unset, it is that of the job's attack.
patch_size: null
# Certify each clean image, at up to 666 forward passes for six masks an axis.
certify: true
