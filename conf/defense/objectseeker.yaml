_target_: patchsweep.defenses.objectseeker.ObjectSeeker
name: objectseeker
# Tuned. A masked copy's box needs a score this share of the way from victim.confidence to 1.
margin: [0.5, 0.7, 0.85, 0.3, 0.15, 0]
# Along each axis.
lines: 30
# A box that has this share of its area in one of the victim's own is a fragment of it.
fragment_ioa: 0.6
