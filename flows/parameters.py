"""The types of the flows' parameters. Prefect's UI makes its forms from them."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

Data = Annotated[
    str,
    BeforeValidator(lambda data: os.fspath(data) if isinstance(data, os.PathLike) else data),
    Field(description="A path as the worker sees it, or a URL without its password."),
]
Out = Annotated[Path, Field(description="The output folder, as the worker sees it.")]
Preset = Annotated[str | None, Field(description="A layout's name. Detected if not given.")]
ConfigFile = Annotated[
    Path | None,
    BeforeValidator(lambda path: path or None),  # an unset variable in prefect.yaml becomes ""
    Field(description="Default: ehrpipe.yaml among the tables."),
]
Task = Annotated[str | None, Field(description="mortality, readmission or a task file.")]
Overrides = Annotated[tuple[str, ...], Field(description="Settings, each as key=value.")]
AcceptDrift = Annotated[bool, Field(description="Make this delivery the baseline for drift.")]
ScoreAnyway = Annotated[bool, Field(description="Score data unlike the model's.")]
Model = Annotated[Path, Field(description="A model's zip, or the output folder that holds it.")]
FromDate = Annotated[str | None, Field(description="Leave out landmarks before this YYYY-MM-DD.")]
Wait = Annotated[
    float | None, Field(ge=0, description="For the folder's lock. Default: output.wait_seconds.")
]
