_target_: patchsweep.data.folder.FolderData
name: folder
root: null
test_root: null
labels: true
validation_fraction: 0.1
test_fraction: 0.3
max_images: 10000
# The bits that the values of 16-bit files really have. Unset, a file that leaves its top two unused is refused.
bit_depth: null
# Re-encoded, resized or brightened copies and neighbouring frames count as one photograph.
# Unset, they do, but a folder that is largely one such photograph is refused.
join_near_copies: null
