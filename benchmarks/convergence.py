"""The default fit against one that is four times as long, on the same test images and draws."""

import sys

from benchmarks.common import fresh_job, success

ALLOWED_GAP = 0.05
ROWS = {
    "class 878, any angle": ["target.classes=878", "transform=any_angle"],
    "scale 0.2": ["transform.scale_min=0.2", "transform.scale_max=0.2"],
    "MobileNetV2": ["victim.name=mobilenetv2_100.ra_in1k"],
    "ResNet-50": ["victim.name=resnet50.a1_in1k"],
    "ViT": ["victim.name=vit_tiny_patch16_224.augreg_in21k_ft_in1k"],
}


def measured(*overrides: str) -> tuple[int, float]:
    with fresh_job(*overrides) as job:
        attack = job.attack.validated_on(job.splits.validation)
        [fitted] = attack.patches(job.undefended, job.threat, job.targets, job.splits.train, job.runtime)
        steps, rate = len(fitted.history), success(job, fitted)
    print(f"  {steps} steps: {rate:.1%}, {fitted.effort}", flush=True)
    return steps, rate


def main(folder: str, *rows: str) -> None:
    for name in rows or ROWS:
        print(name, flush=True)
        overrides = ["data=folder", f"data.root={folder}", "trainer.accelerator=auto", *ROWS[name]]
        steps, rate = measured(*overrides)
        if rate < 1 - ALLOWED_GAP:  # Above that, no fit can be further ahead.
            measured(*overrides, f"attack.steps={4 * steps}")


if __name__ == "__main__":
    main(*sys.argv[1:])
