import copy
import math
import runpy

import pytest
import torch
from board_games import EMPTY, after, as_roots, is_best, minimax, moves, positions
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from toys import ROOT

from canter._errors import NonFiniteError, SpecError, UsageError
from canter.collectors import Collector
from canter.data import Categorical, Composite, MCTSForest, OneHot, Unbounded
from canter.envs import EnvBase, ExplorationType, StepCounter, set_exploration_type
from canter.envs.native import CartPole, ConnectFour, TicTacToe
from canter.search import GumbelSearch, LearnedModel, PUCTSearch, UCTSearch, play_match

Nim = runpy.run_path(ROOT / "examples/my_game.py")["Nim"]
GAME = TicTacToe()


def blank(board):
    return torch.zeros(len(board), 9), torch.zeros(len(board))


class Net(nn.Module):
    def __init__(self, actions=9):
        super().__init__()
        self.layer = nn.LazyLinear(actions + 1)

    def forward(self, x):
        out = self.layer(x.flatten(1))
        return out[:, :-1], out[:, -1]


class Dynamics(Net):
    def forward(self, state, action):
        return super().forward(torch.cat([state, action[:, None]], 1).tanh())


def start(count=1):
    return as_roots([EMPTY] * count)


def with_empty_cells(count):
    return [board for board in positions() if board.count(0) == count]


@pytest.mark.parametrize("kind", [PUCTSearch, UCTSearch])
def test_with_no_knowledge_it_plays_as_minimax_in_every_position(kind):
    for empty, simulations in enumerate([1, 10, 50, 250, 400, 800, 1600, 1600, 30], 1):
        boards = with_empty_cells(empty)
        search = kind(GAME, *[blank] * (kind is PUCTSearch), simulations)
        actions = search(as_roots(boards))["action"].tolist()
        assert [b for b, a in zip(boards, actions, strict=True) if not is_best(b, a)] == []


def test_with_exact_values_gumbel_finds_minimax_in_every_position_whatever_the_prior():
    def values(boards):
        return torch.tensor([float(minimax(board)) for board in boards])

    def oracle(board):
        cells = (board[:, 0] + 2 * board[:, 1]).flatten(1).long()
        return torch.randn(len(board), 9), table[cells @ digits]

    digits = 3 ** torch.arange(9)
    table = torch.full((3**9,), math.nan)  # so a finished game's value must not be read
    table[(torch.tensor(positions()) % 3) @ digits] = values(positions())
    for empty in range(1, 10):
        boards = with_empty_cells(empty)
        found = GumbelSearch(GAME, oracle, empty)(as_roots(boards))
        assert all(map(is_best, boards, found["action"].tolist()))
        torch.testing.assert_close(found["search_value"][:, 0], values(boards))


def test_uct_solves_a_game_of_the_users():
    game, heaps = Nim(), torch.tensor([1, 2, 3, 5, 6, 7])
    found = UCTSearch(game, 200)(game._position(heaps, heaps % 2))
    assert torch.equal(found["action"] + 1, heaps % 4)


def test_both_kinds_of_playout_agree():
    game = ConnectFour(4)
    roots = game.reset()
    for ply in range(12):
        roots = game.step(roots.set("action", torch.tensor([0, 1, 3, 5]) + ply // 3 % 2))["next"]
    state = {(key,): x.repeat_interleave(3000, 0) for key, x in roots.items()}
    fast, general = (UCTSearch(game, 1, gamma=0.95, max_playout=limit) for limit in (42, 41))
    means = [s._play_out(s._model, state).view(4, -1).mean(1) for s in (fast, general)]
    torch.testing.assert_close(*means, atol=0.05, rtol=0)


def test_the_model_is_called_once_for_each_simulation():
    sizes = []
    PUCTSearch(GAME, lambda board: (sizes.append(len(board)), blank(board))[1], 20)(start(5))
    assert sizes == [5] * 21


@pytest.mark.parametrize("kind", [PUCTSearch, GumbelSearch, UCTSearch])
def test_a_search_is_a_policy(kind):
    search = kind(GAME, *[blank] * (kind is not UCTSearch), 8)
    assert GAME.rollout(9, search)["next", "done"][-1]
    with set_exploration_type(ExplorationType.RANDOM):
        padded = TicTacToe(30).rollout(9, search, break_when_all_done=True)
    assert not padded["collector", "mask"].all()
    with Collector(TicTacToe(4), search, frames_per_batch=48) as collector:
        batch = next(iter(collector))
    for data in (padded, batch):
        assert data["search_value"].shape == (*data.shape, 1)
        assert (data["search_visits"].sum(-1) == 8).all()
        torch.testing.assert_close(data["search_probs"].sum(-1), torch.ones(data.shape))
        assert not data["search_probs"][~data["action_mask"]].any()
    assert copy.deepcopy(search)(start(6).reshape(2, 3))["action"].shape == (2, 3)


@pytest.mark.parametrize("kind", [PUCTSearch, GumbelSearch])
def test_noise_comes_only_with_exploration_and_from_torchs_generator(kind):
    search = kind(GAME, Net(), 8)
    assert len(search(start(50))["action"].unique()) == 1
    with set_exploration_type(ExplorationType.RANDOM):
        with torch.random.fork_rng(devices=[]):
            first = search(start(50))
        assert (first == search(start(50))).all()
    assert len(first["action"].unique()) > 1
    assert len(first["search_visits"].unique(dim=0)) > 2


def test_draws_follow_their_distributions():
    logits = torch.tensor([0.0, 1.0, 2.0, -math.inf])
    model = LearnedModel(lambda x: x, lambda x, a: (x, x))
    roots = TensorDict(observation=torch.zeros(20_000), batch_size=[20_000])

    def network(x):
        return logits.expand(len(x), 4), x

    def shares(found):
        return found["action"].bincount(minlength=4) / len(found)

    with set_exploration_type(ExplorationType.RANDOM):
        found = GumbelSearch(model, network, 4)(roots)
        torch.testing.assert_close(shares(found), logits.softmax(0), atol=0.01, rtol=0)
        found = PUCTSearch(model, network, 20, noise_fraction=0, temperature=0.5)(roots)
        squares = found["search_probs"][0] ** 2
        torch.testing.assert_close(shares(found), squares / squares.sum(), atol=0.01, rtol=0)
        search = PUCTSearch(model, network, 1, noise_fraction=0.5, dirichlet_alpha=0.3)
        search(roots)
    noise = 2 * torch.tensor(search._last.trees.edges["prior"][:, 0]) - logits.softmax(0)
    assert noise.mean(0).tolist() == pytest.approx([1 / 3] * 3 + [0], abs=0.01)
    assert noise[:, 0].var() == pytest.approx((2 / 9) / (3 * 0.3 + 1), abs=0.005)


class Walk(EnvBase):
    """One player, one-hot actions, nested keys, and a goal that is given as state."""

    batch_locked = False

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(seen=Composite(x=Unbounded((1,))))
        self.state_spec = Composite(goal=Unbounded((1,)))
        self.action_spec = OneHot(2)

    def _reset(self, tensordict):
        return TensorDict({("seen", "x"): torch.zeros(1), "goal": torch.full((1,), -3.0)})

    def _step(self, tensordict):
        x = tensordict["seen", "x"].add_(2 * tensordict["action"][..., 1:].float() - 1)
        there = x == tensordict["goal"]
        return TensorDict(
            {("seen", "x"): x, "reward": there.float(), "done": there}, tensordict.shape
        )


def test_one_player_with_keys_of_its_own_and_a_transform():
    env = Walk().append_transform(StepCounter(4))
    network = TensorDictModule(
        lambda x: (0 * x.expand(-1, 2), 0 * x), [("seen", "x")], ["logits", "state_value"]
    )
    for search in (PUCTSearch(env, network, 40, gamma=0.9), UCTSearch(env, 60, gamma=0.9)):
        played = env.rollout(9, search)
        assert played["next", "seen", "x"].flatten().tolist() == [-1, -2, -3]
        assert search.get_tree().subtree[0].is_terminal


@pytest.mark.parametrize("learned", [False, True])
def test_a_captured_model_gives_the_same_search(compiled, learned, recwarn):
    model = LearnedModel(lambda x: x.flatten(1), Dynamics(18), players=2) if learned else GAME
    network, roots = Net(), as_roots(positions()[::300])
    captured = GumbelSearch(model, network, 12, compile=True)
    for _ in range(2):
        found, expected = captured(roots.clone()), GumbelSearch(model, network, 12)(roots.clone())
        torch.testing.assert_close(found.to_dict(), expected.to_dict(), atol=1e-4, rtol=0)
        network.layer.weight.data.mul_(-2)
    captured(roots[:3])
    assert len(compiled) == 1
    assert [str(x.message) for x in recwarn] == []
    network(roots["observation"])[1].sum().backward()


def test_a_collector_that_captures_says_why_it_cannot(compiled):
    search = UCTSearch(GAME, 2)
    collector = Collector(TicTacToe(2), search, frames_per_batch=8, compile_policy=True)
    with pytest.warns(UserWarning, match="a search selects its nodes outside torch"):
        assert next(iter(collector))["search_visits"].sum() == 16


def test_the_tree_goes_to_the_forest():
    board = after(after(after(EMPTY, 0), 4), 1)
    search, roots = PUCTSearch(GAME, blank, 60), as_roots([EMPTY, board])
    with pytest.raises(UsageError, match="no tree before"):
        search.get_tree()
    found, forest = search(roots)[1], MCTSForest()
    tree = search.get_tree(1, forest=forest)
    visits = {int(child.rollout["action"]): child.visits for child in tree.subtree}
    assert visits == {a: n for a, n in enumerate(found["search_visits"].tolist()) if n}
    value = sum(child.visits * child.value for child in tree.subtree) / 60
    assert value == pytest.approx(found["search_value"].item(), abs=1e-6)
    for vertex in tree.vertices().values():
        assert vertex.is_terminal or vertex.visits == 1 + sum(
            c.visits for c in vertex.subtree or ()
        )
    for path in tree.valid_paths():
        steps = tree.rollout_from_path(path)
        assert (GAME.step(steps.exclude("next")) == steps).all()
    assert forest.get_tree(roots[1], compact=False).num_vertices() == tree.num_vertices() > 20
    forest.extend(GAME.rollout(9))
    assert search.get_tree(0, max_depth=1).num_vertices() == 10
    with pytest.raises(UsageError, match="unknown root"):
        search.get_tree(2)


def test_the_trees_of_a_game_join_its_rollout():
    search, forest = PUCTSearch(GAME, Net(), 20), MCTSForest()
    forest.extend(played := GAME.rollout(2, search))
    search(played[0].clone())
    move = search.get_tree(forest=forest).subtree[0]
    before = move.visits, move.value
    search(played[1].clone())
    assert sum(child.visits for child in search.get_tree(forest=forest).subtree) == 20
    assert (move.visits, move.value) == before != (0, 0)


def test_the_tree_of_a_learned_model_has_its_states():
    model = LearnedModel(lambda x: x, lambda x, a: (x + 1, a.float()))
    search = GumbelSearch(model, lambda x: (torch.zeros(len(x), 2), 0 * x), 6)
    search(TensorDict(observation=torch.tensor(5.0)))
    paths = search.get_tree().vertices(key_type="path")
    assert len(paths) == 7
    assert all(vertex.node_data["state"] == 5 + len(path) for path, vertex in paths.items())


def perfect(roots):
    boards = (roots["observation"][:, 0] - roots["observation"][:, 1]).flatten(1).long().tolist()
    best = [next(a for a in moves(tuple(b)) if is_best(tuple(b), a)) for b in boards]
    return roots.set("action", torch.tensor(best))


def test_matches():
    assert play_match(GAME, perfect, perfect, 4).returns == [0] * 4
    match = play_match(GAME, None, perfect, 100)
    assert (match.wins, match.draws + match.losses) == (0, 100)
    assert all(n % 2 == i % 2 for i, n in enumerate(match.lengths) if match.returns[i])
    assert len(set(play_match(GAME, perfect, perfect, 50, random_moves=2).returns)) == 3

    def nim(roots):
        return roots.set("action", (roots["observation"] % 4 - 1).clamp(min=0))

    assert play_match(Nim(), nim, nim, 3).returns == [1, -1, 1]
    with pytest.raises(UsageError, match="two-player"):
        play_match(Walk(), None, None, 1)


def spoilt(which, number, stones):
    def network(board):
        out = blank(board)
        out[which][(board.sum((1, 2, 3)) == stones) & (torch.arange(len(board)) == 1)] = number
        return out

    return PUCTSearch(GAME, network, 30)


def learned(dynamics):
    return PUCTSearch(LearnedModel(lambda x: x, dynamics), blank, 3)


@pytest.mark.parametrize(
    ("search", "error", "text"),
    [
        (spoilt(0, math.nan, 0), NonFiniteError, "NaN in the logits of root 1"),
        (spoilt(0, math.inf, 0), NonFiniteError, "infinity in the logits of root 1"),
        (spoilt(1, math.nan, 2), NonFiniteError, r"NaN in the value .* actions \[0, 1\] .* root 1"),
        (spoilt(0, -math.inf, 1), UsageError, r"\[0\] reach from root 1 has no legal action"),
        (learned(lambda x, a: (x, a / 0 * 0)), NonFiniteError, "NaN in the reward"),
        (learned(lambda x, a: (x[:1], a)), SpecError, r"turned states of shape \[2, 2, 3, 3\]"),
        (learned(lambda x, a: (x.double(), a)), SpecError, "torch.float32 into torch.float64"),
        (learned(lambda x, a: (x, a, a / 1000)), SpecError, "terminated as booleans"),
        (learned(lambda x, a: x), SpecError, r"must return \(state, reward\)"),
        (learned(lambda x, a: (x, 1.0)), SpecError, "rewards must be a tensor"),
        (PUCTSearch(GAME, lambda x: x, 1), SpecError, r"must return \(logits, value\)"),
        (PUCTSearch(GAME, Net(4), 1), SpecError, r"logits of shape \[2, 9\], but got \[2, 4\]"),
        (PUCTSearch(GAME, TensorDictModule(blank, ["x"], ["a", "b"]), 1), SpecError, 'reads "x"'),
        (PUCTSearch(ConnectFour(), blank, 1), SpecError, r"need \[2, 2, 6, 7\]"),
    ],
)
def test_a_bad_model_is_named(search, error, text):
    roots = start(2)
    with pytest.raises(error, match=text):
        search(roots)
    assert "action" not in roots


def test_bad_roots_and_settings_are_named():
    search, roots = UCTSearch(GAME, 4), start(3)
    with pytest.raises(SpecError, match='needs the tensor "player"'):
        search(roots.exclude("player"))
    roots["action_mask"][2] = False
    with pytest.raises(UsageError, match="root 2 has no legal action"):
        search(roots)
    with pytest.raises(UsageError, match="every root is done"):
        search(GAME.rollout(9)[-1]["next"])
    with pytest.raises(UsageError, match="the limit is 16"):
        UCTSearch(GAME, 10**7)(start(100))
    with pytest.raises(UsageError, match="CartPole keeps its state to itself"):
        UCTSearch(CartPole(1), 4)
    three = Nim()
    three.observation_spec = Composite(player=Categorical(3))
    with pytest.raises(UsageError, match=r"must be a Categorical\(2\)"):
        UCTSearch(three, 4)
    for bad in ({"simulations": 0}, {"gamma": 1.5}, {"temperature": math.nan}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            PUCTSearch(GAME, blank, **{"simulations": 1} | bad)
