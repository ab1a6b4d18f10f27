"""Whether an optional dependency is there, asked without importing Prefect."""

from importlib.util import find_spec

from ehrpipe.config.settings import ExecutionSettings
from ehrpipe.errors import UsageError


def require_extras(settings: ExecutionSettings) -> None:
    if settings.dask_address and find_spec("prefect_dask") is None:
        raise UsageError(
            "execution.dask_address: prefect-dask is not installed. "
            "Install ehrpipe's `dask` extra, or remove the setting."
        )
