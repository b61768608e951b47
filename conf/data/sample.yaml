defaults: [folder, _self_]

_target_: patchsweep.data.sample.SampleData
name: sample
validation_fraction: 0.125
test_fraction: 0.375
# Per photograph.
train_crops: 100
test_crops: 12
