import functools

import numpy as np
import pytest
import torch
from board_games import EMPTY, after, as_roots, lost, moves, positions
from tensordict import TensorDict

from canter._errors import SpecError
from canter.collectors import Collector
from canter.envs import SerialEnv, check_env_specs
from canter.envs.libs.registry import make_batched, make_env
from canter.envs.native import ConnectFour, TicTacToe

# A full board on which nobody has four in a line.
DRAW = [int(c) for c in "010101" "101010" "232323" "323232" "454545" "545454" "666666"]  # fmt: skip


def play(game, actions):
    actions = iter(actions)
    return game.rollout(99, lambda td: td.set("action", torch.tensor(next(actions))))


def test_every_move_of_tic_tac_toe():
    assert len(positions()) == 4520
    boards, cells = zip(*[(b, cell) for b in positions() for cell in moves(b)], strict=True)
    found = TicTacToe().step(as_roots(boards).set("action", torch.tensor(cells)))["next"]
    boards = list(map(after, boards, cells))
    for key in ("observation", "player"):
        assert torch.equal(found[key], as_roots(boards)[key])
    assert found["action_mask"].tolist() == [[c in moves(b) for c in range(9)] for b in boards]
    assert found["reward"].flatten().tolist() == [lost(board) for board in boards]
    assert found["terminated"].flatten().tolist() == [not moves(board) for board in boards]
    assert torch.equal(found["done"], found["terminated"])
    assert not found["truncated"].any()


def test_connect_four_has_the_rules_of_pettingzoo():
    from pettingzoo.classic import connect_four_v3

    batch = ConnectFour(200).rollout(42, break_when_all_done=True)
    games = [row[row["collector", "mask"]] for row in batch] + [play(ConnectFour(), DRAW)]
    theirs, results = connect_four_v3.env(), set()
    for game in games:
        theirs.reset()
        after = {key: value.numpy() for key, value in game["next"].items()}
        for t, action in enumerate(game["action"].tolist()):
            mover = theirs.agent_selection
            theirs.step(action)
            assert theirs.agent_selection == f"player_{after['player'][t]}"
            seen = theirs.observe(theirs.agent_selection)
            assert np.array_equal(np.moveaxis(seen["observation"], 2, 0), after["observation"][t])
            assert theirs.rewards[mover] == after["reward"][t, 0]
            assert theirs.terminations[mover] == after["terminated"][t, 0]
            legal = seen["action_mask"] * (not theirs.terminations[mover])
            assert np.array_equal(legal, after["action_mask"][t])
        assert theirs.terminations[mover]
        results.add(theirs.rewards["player_0"])
    assert results == {-1, 0, 1}


@pytest.mark.parametrize("name", ["native/TicTacToe", "native/ConnectFour"])
def test_a_game_alone_in_a_batch_and_in_a_collector(name):
    for env in (make_env(name), make_batched(name, 3), SerialEnv(2, lambda: make_env(name))):
        check_env_specs(env)
        with Collector(env, frames_per_batch=50 * env.batch_size.numel()) as collector:
            batch = next(iter(collector))
        assert batch["action_mask"].gather(-1, batch["action"][..., None]).all()
        starts = batch["next", "done"][..., :-1, 0]
        assert starts.any()
        assert not batch["observation"][..., 1:, :, :, :][starts].any()
        assert not batch["player"][..., 1:][starts].any()


def test_illegal_moves_are_refused():
    with pytest.raises(SpecError, match=r"action 0 is illegal: the legal ones are \[1, 2, 3, 4, 5"):
        play(ConnectFour(), [0] * 7)
    for action in (-1, 9):
        with pytest.raises(SpecError, match=f"action {action} is illegal in game 1"):
            TicTacToe().step(as_roots([EMPTY] * 2).set("action", torch.tensor([0, action])))
    over = play(TicTacToe(), [0, 3, 1, 4, 2])[-1]["next"]
    with pytest.raises(SpecError, match="that game is over"):
        TicTacToe().step(over.set("action", torch.tensor(8)))
    with pytest.raises(SpecError, match='no "observation"'):
        TicTacToe().step(TensorDict(action=torch.tensor(0)))


def test_playouts_have_the_exact_mean_of_random_play():
    @functools.cache
    def mean(board):
        ends = [1 if lost(b) else -0.9 * mean(b) for b in (after(board, c) for c in moves(board))]
        return sum(ends) / max(len(ends), 1)

    boards = positions()[::150]
    found = TicTacToe()._play_out(as_roots(boards)["observation"].repeat(4000, 1, 1, 1), 0.9)
    expected = torch.tensor([float(mean(board)) for board in boards])
    torch.testing.assert_close(found.view(4000, -1).mean(0), expected, atol=0.05, rtol=0)
