"""The whole typed configuration of `task=evaluate`."""

from typing import Literal

from patchsweep.attacks.base import Attack
from patchsweep.attacks.targets import Targets
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.source import DataSource
from patchsweep.defenses.base import Defense
from patchsweep.evaluation.grid import Grid
from patchsweep.geometry.ranges import Location, Ranges
from patchsweep.report.tracking import LoggerSettings
from patchsweep.schema import Component, Schema, UserPath
from patchsweep.tasks.report import ReportSettings
from patchsweep.victims.classifier import VictimSource


class LocationSettings(Schema):
    name: Location


class Settings(Schema):
    task: Literal["evaluate"]
    seed: int
    store: UserPath
    data: Component[DataSource]
    victim: Component[VictimSource]
    attack: Component[Attack]
    defense: Component[Defense]
    transform: Ranges
    location: LocationSettings
    target: Targets
    test: Grid
    trainer: TrainerSettings
    logger: LoggerSettings
    report: ReportSettings
