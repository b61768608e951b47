"""The W&B workspace: one saved view of a project, whose panels show the keys that tracking.py logs."""

import logging
from typing import Any

from patchsweep.errors import first_line
from patchsweep.report.tracking import CURVES, LoggerSettings, import_wandb
from patchsweep.transforms.axes import AXES

log = logging.getLogger(__name__)
# The view's title, and its fixed place in the project's addresses, by which a later command finds it.
VIEW = "patchsweep"


def save_workspace(logger: LoggerSettings) -> str | None:
    """Return the view's address, or None after saying what went wrong."""
    wandb = import_wandb()
    from wandb_workspaces.workspaces import Workspace

    try:
        wandb.setup(wandb.Settings(silent=True, mode="online"))
        entity = logger.entity or wandb.Api(timeout=round(logger.timeout)).default_entity
        workspace = Workspace(entity=entity, project=logger.project, name=VIEW)
        # The SDK has no public way to choose this, and would draw a new one at every save.
        workspace._internal_name = f"nw-{VIEW}-v"
        try:
            workspace = Workspace.from_url(workspace.url)
        except ValueError as error:
            # Any other error must not lead to a second view.
            if not str(error).startswith(f"Workspace `{VIEW}` not found"):
                raise
        workspace.sections = sections()
        return workspace.save().url
    except Exception as error:  # The SDK's errors share no base class.
        log.error("The dashboard was not saved: %s", first_line(error))
        return None
    finally:
        wandb.teardown()


def sections() -> list[Any]:
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces.workspaces import Section

    def pictures(*keys: str) -> list[Any]:
        return [panels.MediaBrowser(title=key, media_keys=[key], gallery_axis="run") for key in keys]

    def tables(*keys: str) -> list[Any]:
        return [panels.WeavePanelSummaryTable(table_name=key) for key in keys]

    grids = pictures(*(f"{name}-grid" for name in (*(axis.name for axis in AXES), "joint")))
    contents = {
        "Shift grids": [*grids, *tables("pooled")],
        "Training": [panels.LinePlot(title=title, x="Step", y=[f"mean/{name}"]) for name, title in CURVES.items()],
        "Patches": [panels.MediaBrowser(title="patches", media_keys=["patches"], gallery_axis="index", num_columns=8)],
        "Defense leaderboard": [*tables("leaderboard", "table1", "table2"), *pictures("tradeoff", "cost")],
    }
    return [Section(name=name, panels=own, is_open=True) for name, own in contents.items()]
