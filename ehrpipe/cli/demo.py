"""`ehrpipe demo`. Libraries are imported inside, so that --help answers at once."""

from pathlib import Path
from typing import Annotated

from ehrpipe import api
from ehrpipe.cli.terminal import show, show_run
from ehrpipe.engine.request import NoPrefect, Option, Overrides, RunRequest

# Enough for the model to come near the true risk, and for `tuning` alone to judge BEHRT.
DEMO_SUBJECTS = 6000


def demo(
    out: Annotated[Path, Option("Default: ehrpipe-demo.", read=Path)] = Path("ehrpipe-demo"),
    overrides: Overrides = (),
    no_prefect: NoPrefect = False,
) -> None:
    """Simulate a small cohort and run everything on it."""
    from importlib.resources import files

    from ehrpipe.results.summary import Summary
    from ehrpipe.simulation.mimic import simulate
    from ehrpipe.store.folder import Folder

    Folder.create(out)
    tables = out / "tables"
    rows = simulate(tables, DEMO_SUBJECTS, seed=0, scenario="signal")
    show(f"Simulated {tables}: " + ", ".join(f"{n:,} {table}" for table, n in rows.items()))
    in_checkout = Path(__file__).parents[2] / "data" / "demo.yaml"
    config = in_checkout if in_checkout.is_file() else files("ehrpipe.example") / "demo.yaml"
    request = RunRequest(tables, out, config=Path(str(config)), overrides=overrides)
    show_run(Summary.from_dict(api.process(request, prefect=not no_prefect).summary), out)
