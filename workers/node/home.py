"""Under `serve --hosts`, each host's user may have another home."""

import dataclasses
import os
from pathlib import Path

from tidegate.workers.spec import LaunchSpec

OWN_HOME_VARIABLE = "TIDEGATE_OWN_HOME"
FIRST_HOME_VARIABLE = "TIDEGATE_FIRST_HOME"


def localized(spec: LaunchSpec) -> LaunchSpec:
    """The controller has spelled `~` as the first host's home. A path there that is not here lies in this host's."""
    first, here = os.environ.get(FIRST_HOME_VARIABLE), os.environ.get(OWN_HOME_VARIABLE)
    if not first or not here:
        return spec

    def moved(path: str) -> str:
        return str(here / Path(path).relative_to(first)) if Path(path).is_relative_to(first) else path

    def located(path: str) -> str:
        return path if os.access(path, os.F_OK) else moved(path)

    python = spec.python if spec.container or not spec.python else located(spec.python)
    model = spec.model if spec.container and not os.access(moved(spec.model), os.F_OK) else located(spec.model)
    return dataclasses.replace(
        spec, model=model, python=python, folder=located(spec.folder), log_path=moved(spec.log_path)
    )
