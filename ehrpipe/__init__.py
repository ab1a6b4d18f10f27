"""From raw hospital records to validated tensors and a BEHRT survival model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ehrpipe.run import Run

__version__ = "0.1.0"
__all__ = ["__version__", "open_run"]

# These libraries read their telemetry switches on import, and every route to them passes here.
os.environ["DO_NOT_TRACK"] = "1"
os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
os.environ["GX_ANALYTICS_ENABLED"] = "false"

# In a checkout, flows/ and schemas/ lie beside this package; a wheel installs them inside it.
_here = Path(__file__).parent
if not (_here / "schemas").is_dir():
    __path__.append(str(_here.parent))


def open_run(out: str | os.PathLike[str]) -> "Run":
    """Open the latest run in an output folder."""
    from ehrpipe.run import Run

    return Run(Path(out))
