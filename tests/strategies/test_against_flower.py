"""The coordinator's side of each strategy, over three rounds of made-up updates."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from hypothesis import given
from hypothesis import strategies as st

from fedsmear.configs.federation import StrategySettings
from fedsmear.strategies import LocalRound, strategy_for
from fedsmear.strategies.compression import Compression
from fedsmear.strategies.selection import select
from fedsmear.transport.grid import BaseGrid

ADAPTIVE = {"eta": 0.01, "beta_1": 0.5, "beta_2": 0.99, "tau": 1e-3}
TWINS = {
    "fedavg": lambda: flower.FedAvg(),
    "fedavgm": lambda: flower.FedAvgM(server_learning_rate=0.01, server_momentum=0.5),
    "fedadam": lambda: flower.FedAdam(**ADAPTIVE),
    "fedyogi": lambda: flower.FedYogi(**ADAPTIVE),
    "qfedavg": lambda: flower.QFedAvg(client_learning_rate=0.5, q=2),
    "median": lambda: flower.FedMedian(),
    "trimmed_mean": lambda: flower.FedTrimmedAvg(beta=0.2),
    "krum": lambda: flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=4),
}


def record(vector):
    return ArrayRecord({"w": Array(np.array(vector))})


@pytest.mark.parametrize("name", TWINS)
def test_three_rounds_equal_flowers(name):
    rng, theirs, memory = np.random.default_rng(0), TWINS[name](), {}
    BaseGrid.__init__(SimpleNamespace(), 1, {})
    grid, sizes = SimpleNamespace(get_node_ids=lambda: range(2, 7)), [7] * 5 if name == "krum" else [5, 40, 300, 9, 70]
    ours = expected = rng.normal(size=9)
    for number in (1, 2, 3):
        changes, losses = rng.normal(size=(5, 9)) * rng.uniform(0.1, 3, (5, 1)), rng.uniform(0.1, 2, 5)
        asked = theirs.configure_train(number, record(expected), ConfigRecord(), grid)
        replies = [
            Message(
                RecordDict(
                    {"a": record(expected + change), "m": MetricRecord({"num-examples": size, "train_loss": loss})}
                ),
                reply_to=message,
            )
            for message, change, size, loss in zip(asked, changes, sizes, losses.tolist(), strict=True)
        ]
        expected = theirs.aggregate_train(number, replies)[0]["w"].numpy()

        strategy, parts = strategy_for(StrategySettings(name=name, server_lr=0.01, q=2, lipschitz=2)), []
        for change, size, loss in zip(changes, sizes, losses, strict=True):
            local = LocalRound({}, size / 1000, 1, loss=loss)  # the other labs did not answer
            parts.append(
                {**strategy.contribution({"parameters": change, "buffers": np.empty(0)}, local), "share": local.share}
            )
        sums = {key: sum(part[key] for part in parts) for key in parts[0]}
        change = strategy.combine(parts) if strategy.needs_each else strategy.mean_change(sums)
        ours = ours + strategy.step(change["parameters"], memory, number)
        assert ours == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.floats(0, 1e6), min_size=2, max_size=12), st.floats(0.05, 1), st.integers(0, 99))
def test_no_lab_starves(appeal, share, seed):
    labs, rng, rounds = dict(zip("abcdefghijkl", appeal, strict=False)), np.random.default_rng(seed), []
    longest = 3 * int(np.ceil(1 / share)) + 1
    for _ in range(3 * longest):
        rounds.append(select(labs, share, rounds, rng))
    assert {len(each) for each in rounds} == {int(np.ceil(len(labs) * share - 1e-9))}
    assert all(set().union(*rounds[start : start + longest]) == set(labs) for start in range(2 * longest))


def test_selection_follows_appeal():
    rng = np.random.default_rng(0)
    assert np.mean([select({"a": 3, "b": 1}, 0.5, [], rng) == ["a"] for _ in range(2000)]) == pytest.approx(
        0.75, abs=0.03
    )


@given(st.floats(2, 20), st.integers(0, 99))
def test_compression_loses_nothing_and_gives_every_coordinate_its_turn(ratio, seed):
    thin, rest = Compression(ratio, 101, 1e-3, seed), np.random.default_rng(seed).normal(0, 0.01, 101)
    wanted, arrived = rest.copy(), np.zeros(101)
    for number in range(1, -(-101 // thin.count) + 1):
        sent, rest = thin.squeeze(rest, number, labs=5)
        arrived += thin.expand(sent, number)
    assert arrived + rest == pytest.approx(wanted) and np.abs(rest).max() < 1e-5 and 2 * thin.count <= 4 * 101 / ratio


def test_a_step_that_overflows_leaves_the_control_of_scaffold_finite():
    strategy, parameter = strategy_for(StrategySettings(name="scaffold")), torch.zeros(2, requires_grad=True)
    local = LocalRound({"control": np.zeros(2, np.float32)}, share=1, steps=2)
    for gradient in ([np.nan, np.inf], [2.0, 4.0]):
        parameter.grad = torch.tensor(gradient)
        strategy.adjust([parameter], local)
    assert strategy.contribution({}, local)["control"].tolist() == [1, 2]
