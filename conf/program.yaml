# Hydra's own settings: folders, logging and --help.
hydra:
  run:
    # The microseconds keep two commands that start together out of each other's folder.
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: ${hydra.run.dir}
  job:
    name: patchsweep
  callbacks:
    planner:
      _target_: patchsweep.cli.planning.Planner
  hydra_logging:
    handlers:
      console: {stream: "ext://sys.stderr"}
    formatters:
      simple: {format: "%(message)s"}
    root: {level: WARNING}
    loggers:
      patchsweep: {level: INFO}
  job_logging:
    handlers:
      console: {formatter: plain, stream: "ext://sys.stderr"}
      file: {encoding: utf-8}
    formatters:
      plain: {format: "%(message)s"}
    root: {level: WARNING}
    loggers:
      patchsweep: {level: INFO}
  help:
    app_name: patchsweep
    template: |
      patchsweep: how well does an adversarial patch work at angles, sizes and places it was not made for,
      and which defense helps?

      Usage: patchsweep [-m] [group=option] [key=value] ...

        patchsweep -m transform.rotation_max=0,36,72          sweep: one job per value
        patchsweep data=folder data.root=my/images            your images
        patchsweep victim.name=resnet34 victim.checkpoint=my.pt
        patchsweep 'target.classes=[859,banana]'              indices, names or WordNet ids
        patchsweep attack=file attack.path=patch.png target.classes=banana
        patchsweep -m defense=none,saliuitl                   what the defense recovers, and what it costs
        patchsweep -m attack=worst_case defense=nutnet,fns    a leaderboard, under attacks that know each defense
        patchsweep target=none                                an untargeted patch
        patchsweep task=scan defense=saliuitl data=folder data.root=clean data.test_root=suspect
        patchsweep victim=darknet victim.cfg=my.cfg victim.checkpoint=my.weights data=voc data.root=VOCdevkit
        patchsweep -m attack=adaptive attack.stealth=0,0.1,0.5 defense=saliuitl
        patchsweep task=finetune data=folder data.root=my/classes
        patchsweep experiment=rotation size=small             a study of a paper, scaled down
        patchsweep task=report 'report.runs=[first,second]'   one report from earlier sweeps
        patchsweep -m seed=0,1,2 hydra/launcher=ray           a job on each GPU; also ray_cluster, slurm, slurm_cpu
        patchsweep task=dashboard logger.mode=online          the W&B workspace; uploads any report.runs

      A run writes report.html, summary.csv and figures under outputs/. Nothing is uploaded
      unless you add logger.mode=online.

      == Groups (group=option) ==

      $APP_CONFIG_GROUPS
      == Settings (key=value; add --help to any command to see its own) ==

      $CONFIG
      Scales are the patch's side over the image's shorter side, or on a detector the box's diagonal. Angles are in degrees.
      --hydra-help lists Hydra's own flags.
