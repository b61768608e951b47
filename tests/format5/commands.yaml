# The commands that version 0.6.0 ran to make the folders of these names, with ../format4's files beside them.
classifier: >-
  victim.name=test_resnet victim.checkpoint=weights.safetensors victim.input_size=32 data=folder data.root=images
  data.validation_fraction=0.25 data.join_near_copies=false
detector: >-
  victim=darknet victim.cfg=colour.cfg victim.checkpoint=colour.weights victim.class_names=colour.names data=folder
  data.root=train data.test_root=test data.validation_fraction=0.25 data.join_near_copies=false
runs:
  eot: >-
    {classifier} -m defense=none,fns,nutnet attack.steps=20 target.classes=[0,1] test.rotation=[0,90] test.scale=[0.5]
    test.location=[max_saliency]
  translucent: >-
    {classifier} attack=translucent attack.steps=20 attack.obtrusiveness=0.4 target.classes=1 test.rotation=[45]
    test.scale=[0.4] test.joint=true
  per_image: >-
    {classifier} -m attack=per_image attack.steps=10 attack.size=10 defense=themis,jedi,patchcleanser,pad_region
  saliuitl: >-
    {classifier} attack=per_image attack.steps=10 attack.size=10 defense=saliuitl defense.path=detector.safetensors
    defense.false_alarm_rate=[0.2,0.5]
  hiding: >-
    {detector} -m defense=none,objectseeker attack.steps=30 test.rotation=[30] test.scale=[] scenario=multi_object
  per_box: "{detector} -m attack=per_image attack.steps=10 defense=themis,pad_region"
