"""The Flower ServerApp. Its run config names a run folder in which a study has been opened, and the labs' nodes."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsmear.server.attendance import FaultTolerance
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.post import Channel
from fedsmear.server.study import run_study

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = json.loads(str(context.run_config["study"]))  # Flower's run config is flat
    run = Path(config["run"])
    checkpoint = Checkpoint(run)
    if not checkpoint.has("published"):  # else labs may already have closed the study
        channel = Channel(grid, config["nodes"], config.get("mask_keys"))
        run_study(Federation(channel, checkpoint, FaultTolerance(**config.get("tolerance", {}))), checkpoint, run)
