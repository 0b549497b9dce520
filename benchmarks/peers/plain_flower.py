"""A Flower app on its Ray engine, as in Flower's PyTorch quickstart, with one client to a core."""

import os
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from sizes import LABS, ROUNDS
from workload import Cells, Net, accuracy, report, train

client, server = ClientApp(), ServerApp()


def unpack(message: Message, context: Context, split: str) -> tuple[Net, Cells]:
    model = Net(pretrained=False)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, Cells(split, int(context.node_config["partition-id"]))


@client.train()
def fit(message: Message, context: Context) -> Message:
    model, cells = unpack(message, context, "train")
    train(model, cells)
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(cells)})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def score(message: Message, context: Context) -> Message:
    model, cells = unpack(message, context, str(message.content["config"]["split"]))
    figures = {"accuracy": accuracy(model, cells), "num-examples": len(cells)}
    return Message(RecordDict({"metrics": MetricRecord(figures)}), reply_to=message)


@server.main()
def coordinate(grid: Grid, context: Context) -> None:
    strategy = FedAvg(min_train_nodes=LABS, min_evaluate_nodes=LABS, min_available_nodes=LABS)
    trained = strategy.start(grid, start, ROUNDS, evaluate_config=ConfigRecord({"split": "validation"}))
    asked = strategy.configure_evaluate(1, trained.arrays, ConfigRecord({"split": "test"}), grid)
    report(accuracy=strategy.aggregate_evaluate(1, grid.send_and_receive(asked))["accuracy"])


if __name__ == "__main__":
    start = ArrayRecord(Net().state_dict())
    Path("ray_bootstrap_config.yaml").write_text("{}")  # so that Ray asks no cloud metadata address
    os.environ["HOME"] = str(Path.cwd())
    run_simulation(server, client, LABS, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
