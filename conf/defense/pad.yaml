_target_: patchsweep.defenses.pad.defense.Pad
name: pad
# Tuned. The region starts from the pixels above this percentile of the heat map.
percentile: [80, 85, 90, 93, 96, 98]
# A segment is blackened when more than this share of it lies in the region.
overlap: 0.5
# Of mutual information in the heat map. The rest is the error of recompression.
information_weight: 0.5
# A Segment Anything model, by hub name or folder. null blackens the region itself.
segmenter: facebook/sam-vit-base
# Which points of its grid it is prompted with: those in the region, or all.
prompts: region
