"""Switches that stop our libraries from phoning home. They are read at import, so they are set first."""

import os
from pathlib import Path

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPERGRID_API_URL": "disabled://hub",
    "FLWR_SUPERGRID_ADDRESS": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "ULTRALYTICS_SAFE_LOAD": "1",
}


def stay_offline() -> None:
    """Sets the switches, and gives Flower and Ultralytics settings folders of our own."""
    os.environ.update(SWITCHES)
    # The user's own Flower home may name a remote connection.
    os.environ["FLWR_HOME"] = str(Path("~/.cache/fedsmear/flower").expanduser())
    os.environ["YOLO_CONFIG_DIR"] = str(Path("~/.cache/fedsmear").expanduser())
    os.environ.pop("ULTRALYTICS_API_KEY", None)
