"""From raw hospital records to validated tensors and a BEHRT survival model."""

import os
from pathlib import Path

from ehrpipe.api import (
    evaluate,
    export_model,
    export_study,
    forget,
    issued,
    issued_scores,
    load_model,
    models,
    monitor,
    open_run,
    predict,
    prepare,
    pretrain,
    promote,
    promotions,
    recalibrate,
    rollback,
    run,
    train,
    validate,
)

__version__ = "0.3.0"
__all__ = [
    "__version__",
    "evaluate",
    "export_model",
    "export_study",
    "forget",
    "issued",
    "issued_scores",
    "load_model",
    "models",
    "monitor",
    "open_run",
    "predict",
    "prepare",
    "pretrain",
    "promote",
    "promotions",
    "recalibrate",
    "rollback",
    "run",
    "train",
    "validate",
]

# These libraries read their telemetry switches on import, and every route to them passes here.
os.environ["DO_NOT_TRACK"] = "1"
os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
os.environ["GX_ANALYTICS_ENABLED"] = "false"

# In a checkout, flows/ and schemas/ lie beside this package; a wheel installs them inside it.
_here = Path(__file__).parent
if not (_here / "schemas").is_dir():
    __path__.append(str(_here.parent))
