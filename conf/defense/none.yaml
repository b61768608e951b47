_target_: patchsweep.defenses.none.NoDefense
name: none
