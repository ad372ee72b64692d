import json
import runpy

import pytest
import torch
from board_games import as_roots, games_lost, is_best, positions
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from toys import ROOT

from canter._errors import UsageError
from canter._storage.tree import load_tree
from canter.algorithms.alphazero import value_targets
from canter.cli import main
from canter.trainers import AlphaZeroTrainer, load_policy
from canter.trainers._resuming import resume

NIM = f"{ROOT}/examples/my_game.py:Nim"
TINY = {"num_envs": 4, "frames_per_batch": 16, "total_frames": 64, "simulations": 3, "hidden": 8}


def trained(env, **settings):
    with AlphaZeroTrainer(env, progress=False, **settings) as trainer:
        trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("lmbda", "expected"),
    [
        (1, [0.25, -0.5, -1, 1.5, 3.0]),
        (0, [-10, 15, -1, 1.5, 3.0]),
        (0.5, [-6.8125, 7.25, -1, 1.5, 3.0]),
    ],
)
def test_value_targets_take_the_side_of_the_mover(lmbda, expected):
    """Player 1 moves twice and loses 1. Then a truncated episode, and one that the batch cuts."""

    def column(*values):
        return torch.tensor(values).view(1, -1, 1)

    after = {"player": column(1, 1, 0, 0, 1), "guess": column(9.0, 9, 9, 3, -2)}
    after |= {"done": column(0, 0, 1, 1, 0) > 0, "terminated": column(0, 0, 1, 0, 0) > 0}
    steps = {"player": column(0, 1, 1, 0, 0), "search_value": column(9.0, 20, 30, 9, 9)}
    batch = TensorDict(steps | {"next": after, "done": column(0, 0, 0, 0, 0) > 0}, [1, 5])
    network = TensorDictModule(lambda x: x, ["guess"], ["state_value"])
    reward = column(0.0, 0, -1, 0, 2)[..., 0]
    assert value_targets(batch, reward, network, 0.5, lmbda).flatten().tolist() == expected


def test_it_learns_tic_tac_toe():
    trainer = trained("native/TicTacToe", total_frames=40_000)
    assert games_lost(trainer.policy) == [0, 0]
    alone = trainer.policy.network(as_roots(positions()))["action"].tolist()
    assert sum(map(is_best, positions(), alone)) > 0.9 * len(alone)  # random moves get 58%
    assert trainer.evaluate().mean_return > 0.2


def test_the_commands_on_a_game_of_the_users(tmp_path, capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, words)])
        assert exit.value.code == 0, capsys.readouterr().err
        return capsys.readouterr().out

    settings = ["env_kwargs.stones=9", "total_frames=6144", "frames_per_batch=512", "simulations=8"]
    assert "mean return" in run("train", "alphazero", NIM, *settings, "--out", tmp_path)
    returns = json.loads(run("eval", tmp_path, "--json", "--trust-code", "--episodes", 20))[
        "returns"
    ]
    assert returns[::2] == [1] * 10  # whoever starts can force a win
    policy, heaps = load_policy(tmp_path, trust_code=True), torch.tensor([9, 7, 6, 5, 3, 2, 1])
    roots = runpy.run_path(NIM[:-4])["Nim"]()._position(heaps, (heaps != 9).long())
    assert torch.equal(policy(roots)["action"] + 1, heaps % 4)


class Convolved(nn.Conv2d):
    def __init__(self, specs):
        super().__init__(specs["observation"].shape[0], 4, 3)

    def forward(self, board, player):
        return super().forward(board).relu().flatten(1)


def test_an_encoder_of_the_users_is_trained():
    with AlphaZeroTrainer(
        "native/ConnectFour", encoder=Convolved, progress=False, **TINY
    ) as trainer:
        weight = trainer.policy.network.features.encoder.weight
        before = weight.clone()
        trainer.train()
    assert (weight - before).abs().max() > 1e-3


class Slippery(runpy.run_path(NIM[:-4])["Nim"]):
    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def _step(self, tensordict):
        slips = torch.rand(tensordict.shape, generator=self.generator) < 0.3
        return super()._step(tensordict.set("action", tensordict["action"] * ~slips))


class Saved(Slippery):
    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("game", [Saved, Slippery])
def test_a_game_with_its_own_generator_is_restored(game):
    first, second = (AlphaZeroTrainer(game, progress=False, **TINY) for _ in range(2))
    states = []
    first.add_hook("update", lambda t: states.append(t.state_dict()), every=32)
    first.train()
    second.load_state_dict(states[0])
    second.train()
    torch.testing.assert_close(
        first.policy.state_dict(), second.policy.state_dict(), atol=0, rtol=0
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (
            "native/TicTacToe",
            {"eval_every": 16, "eval_episodes": 2, "normalize_observations": True},
        ),
        ("native/ConnectFour", {"search": "gumbel", "compile": True}),
        (NIM, {"replay": {"capacity": 20}}),
    ],
    ids=["evaluated", "captured", "own"],
)
def test_a_resumed_run_ends_as_one_left_alone(tmp_path, compiled, env, settings):
    trained(env, out=tmp_path / "a", **TINY, **settings)
    assert len(compiled) == 2 * ("compile" in settings)
    with AlphaZeroTrainer(env, out=tmp_path / "b", progress=False, **TINY, **settings) as trainer:
        trainer.add_hook("update", lambda t: t.stop(), every=32)
        trainer.train()
    with resume(tmp_path / "b", progress=False, trust_code=True) as trainer:
        assert trainer.frames == 32
        trainer.train()
    weights = (load_tree(tmp_path / x / "policy.safetensors", "canter.policy") for x in "ab")
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("env", "settings", "text"),
    [
        ("CartPole-v1", {}, "keeps its state to itself"),
        ("native/TicTacToe", {"num_envs": 3, "frames_per_batch": 8}, "multiple of num_envs"),
        ("native/TicTacToe", {"replay": {"capacity": 10}}, "cannot hold one batch"),
        ("native/TicTacToe", {"transforms": [{"name": "DoubleToFloat"}]}, "takes no transforms"),
    ],
)
def test_mistakes_are_named(env, settings, text):
    with pytest.raises(UsageError, match=text):
        AlphaZeroTrainer(env, **settings)
