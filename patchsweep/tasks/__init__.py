"""Classification and detection: all that differs between the two is behind `Task`."""

from patchsweep.tasks.base import Task
from patchsweep.tasks.classification import Classification
from patchsweep.tasks.detection import Detection

CLASSIFICATION, DETECTION = Classification(), Detection()
TASKS: dict[str, Task] = {task.name: task for task in (CLASSIFICATION, DETECTION)}
