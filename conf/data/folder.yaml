_target_: patchsweep.data.folder.FolderData
name: folder
root: null
test_root: null
labels: true
validation_fraction: 0.1
test_fraction: 0.3
max_images: 10000
