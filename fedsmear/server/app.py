"""The Flower ServerApp. Its run config names a run folder in which a study has been opened."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.study import run_study

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run = Path(str(context.run_config["run"]))
    run_study(Federation(grid, Checkpoint(run).plan()), run)
