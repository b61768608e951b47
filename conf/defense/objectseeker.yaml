_target_: patchsweep.defenses.objectseeker.ObjectSeeker
name: objectseeker
# The dial. The score that a masked copy's box needs.
confidence: [0.8, 0.9, 0.7, 0.6, 0.5, 0.4]
# Along each axis.
lines: 30
# A box that has this share of its area in one of the victim's own is a fragment of it.
fragment_ioa: 0.6
