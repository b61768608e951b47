# What size=small changes in each experiment, so that two cores manage it. A bare name chooses a group's option.
patch_study: &patch_study
  victim: resnet18
  target: {sample: 5}
  attack: {steps: 400, batch_size: 2}
  test: {images: 64}
  trainer: {precision: auto, bank_size: 5}
experiments:
  rotation:
    <<: *patch_study
    test: {images: 48}
    sweep: {transform.rotation_max: "0,36,108,180"}
  scale_from:
    <<: *patch_study
    test: &scales {images: 64, scale: [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5]}
    sweep: {transform.scale_min: "0.05,0.2,0.4"}
  scale_up_to:
    <<: *patch_study
    test: *scales
    sweep: {transform.scale_max: "0.15,0.3,0.5"}
  joint:
    <<: *patch_study
    test: {images: 48, rotation: [0, 90, 180], scale: [0.2, 0.3, 0.45]}
    sweep: {transform.rotation_max: "0,180", transform.scale_min: "0.05,0.4"}
  location:
    <<: *patch_study
    # Two classes a group, so that each has a spread.
    target: {sample: 6}
    trainer: {precision: auto, bank_size: 6}
    test: {images: 128}
  transparency:
    <<: *patch_study
    attack: {steps: 400, batch_size: 2, control_steps: null}
    test: {images: 128}
  obtrusiveness:
    <<: *patch_study
    test: {images: 128}
    sweep: {attack.obtrusiveness: "0.1,0.2"}

  saliuitl:
    victim: resnet18
    attack: {steps: 100}
    test: {images: 32}
    trainer: {precision: auto}
  saliuitl_cifar10:
    attack: {steps: 100}
    test: {images: 48}
    trainer: {precision: auto}
  saliuitl_shift:
    <<: *patch_study
    target: &toaster {sample: 5, classes: [toaster]}
    attack: {steps: 800, batch_size: 2}
  saliuitl_translucent:
    <<: *patch_study
    target: *toaster
    sweep: {attack.obtrusiveness: "0.1,0.2,0.4,0.8"}

  # The baselines go without Segment Anything, and mostly without PatchCleanser, which would take most of the time.
  baselines: &baselines
    attack: {steps: 100}
    test: {images: 40}
    tuning: {images: 24}
    trainer: {precision: auto}
    sweep: {defense: "saliuitl,nutnet,pad_region,jedi,themis,themis_50,fns,fns_e,fns_g"}
  baselines_cifar10:
    <<: *baselines
    data: {max_images: 1000}
    test: {images: 48}
  baselines_cost:
    <<: *baselines
    test: {images: 10, timed: 8}
    sweep: {defense: "saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,jedi,themis,fns,patchcleanser"}

  hiding: &hiding
    attack: {steps: 600, batch_size: 2}
    test: {images: 32}
  saliuitl_adaptive:
    <<: *hiding
    sweep: {seed: "0,1,2"}
  baselines_adaptive:
    <<: *hiding
    tuning: {images: 32}
    sweep: {seed: "0,1,2", attack.stealth: "0,0.1,0.5", defense: "nutnet,pad_region,jedi,themis,objectseeker,fns"}
  saliuitl_boxes: &boxes
    attack: {steps: 1500, batch_size: 2}
    scenario: {any_class: false}
    test: {images: 100}
  baselines_boxes:
    <<: *boxes
    tuning: {images: 32}
    sweep: {defense: "saliuitl,nutnet,pad_region,jedi,themis,themis_50,objectseeker,fns,fns_e,fns_g"}
  baselines_boxes_cost:
    <<: *boxes
    test: {images: 10, timed: 8}
    tuning: {images: 32}
    sweep: {defense: "saliuitl_4,saliuitl_10,saliuitl,saliuitl_50,nutnet,jedi,themis,fns,objectseeker"}
