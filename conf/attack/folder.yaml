_target_: patchsweep.attacks.folder.FolderAttack
name: folder
root: null
