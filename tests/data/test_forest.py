import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from toys import ROOT

from canter._errors import SpecError, UsageError
from canter.collectors import Collector
from canter.data import MCTSForest
from canter.data.forest._format import Format
from canter.envs.libs.registry import make_env
from canter.envs.native import TicTacToe


def rollout(start, steps):
    """From steps of (action, next observation, reward, done)."""
    action, after, reward, done = map(torch.tensor, zip(*steps, strict=True))
    following = {"observation": after, "reward": reward[:, None].float(), "done": done[:, None]}
    before = torch.cat([torch.tensor([start]), after[:-1]])
    return TensorDict({"observation": before, "action": action, "next": following}, [len(steps)])


def walk(*places):
    return rollout(places[0], [(place, place, 0, False) for place in places[1:]])


def at(place):
    return TensorDict(observation=torch.tensor(place))


def forest_of(*rollouts):
    forest = MCTSForest()
    for own in rollouts:
        forest.extend(own)
    return forest


def steps_of(data):
    if data is None:
        return []
    keys = "action", ("next", "observation"), ("next", "reward"), ("next", "done")
    return list(zip(*(data[key].flatten().tolist() for key in keys), strict=True))


def shape_of(tree):
    return steps_of(tree.rollout), [shape_of(child) for child in tree.subtree or ()]


def expected_shape(steps, trie, compact, depth, top=True):
    """A plain trie, a dict from a step to a trie, in the form of `shape_of`."""
    while len(trie) == 1 and (compact or (top and not steps)):
        ((step, trie),) = trie.items()
        steps = [*steps, step]
    below = trie.items() if depth else ()
    return steps, [expected_shape([step], t, compact, depth - 1, False) for step, t in below]


def known(steps, trie):
    return 1 + known(steps[1:], trie[steps[0]]) if steps and steps[0] in trie else 0


class Colliding(bytes):
    def __hash__(self):
        return 0


STEP = st.tuples(
    st.integers(0, 1),
    st.integers(0, 3),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from([False] * 5 + [True]),
)
EPISODE = st.tuples(st.integers(0, 4), st.lists(STEP, min_size=1, max_size=6))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(EPISODE, min_size=1, max_size=12), st.sampled_from([1, 2, 99]), st.booleans())
def test_the_forest_is_a_plain_trie(episodes, depth, collide):
    """Four observations and two actions give cycles, transpositions and several outcomes."""
    with pytest.MonkeyPatch.context() as patch:
        if collide:
            plain = Format.identities
            patch.setattr(Format, "identities", lambda *a: [*map(Colliding, plain(*a))])
        forest, roots, places, count = MCTSForest(), {}, {}, 0
        for start, steps in episodes + episodes[:3]:
            forest.extend(rollout(start, steps))
            trie, place = None, start
            for i, step in enumerate(steps):
                if trie is None:
                    if place not in places:
                        places[place] = [roots.setdefault(place, {})]
                    best = max(places[place], key=partial(known, steps[i:]))
                    trie = roots.get(place, best)
                if step not in trie:
                    count, trie[step] = count + 1, {}
                    if not step[3]:
                        places.setdefault(step[1], []).append(trie[step])
                trie, place = None if step[3] else trie[step], step[1]
        first = {place: next(filter(None, tries), {}) for place, tries in places.items()}
        loaded = MCTSForest()
        loaded.load_state_dict(forest.state_dict())
        assert len(forest) == len(loaded) == count
        for place, trie in first.items():
            for own, compact in ((forest, True), (loaded, False)):
                tree = own.get_tree(at(place), max_depth=depth, compact=compact)
                assert shape_of(tree) == expected_shape([], trie, compact, depth)


@pytest.fixture
def forked():
    return forest_of(
        rollout(0, [(1, 1, 0, False), (2, 2, 0, False), (3, 3, 0, False), (4, 4, 1, True)]),
        walk(0, 1, 2, 5, 6),
        walk(0, 1, 2, 5, 7),
    )


def test_a_tree_answers_as_torchrls_does(forked):
    tree = forked.get_tree(at(0))
    assert (tree.num_vertices(), tree.max_length(), tree.parent) == (5, 2, None)
    assert list(forked.valid_paths(tree)) == [(0,), (1, 0), (1, 1)]
    assert tree.edges() == [(0, 1), (0, 2), (2, 3), (2, 4)]
    assert list(tree.vertices(key_type="path")) == [(), (0,), (1,), (1, 0), (1, 1)]
    assert [v.is_terminal for v in tree.vertices().values()] == [False, True, False, False, False]
    assert tree.subtree[1].subtree[0].parent.parent is tree
    assert tree.subtree[0].subtree is None
    assert (tree.rollout_from_path((1, 1)) == walk(0, 1, 2, 5, 7)).all()
    assert tree.rollout.names == ["time"]
    assert forked.to_string(at(0)).split("\n") == [
        "() {'observation': tensor(2)}",
        "(0,) {'observation': tensor(4)}",
        "(1,) {'observation': tensor(5)}",
        " (1, 0) {'observation': tensor(6)}",
        " (1, 1) {'observation': tensor(7)}",
    ]
    assert forked.get_tree(at(2)).rollout is None
    assert forked.get_tree(at(4)).is_terminal
    with pytest.raises(IndexError, match="entry 1 of the path is 2"):
        tree.rollout_from_path((1, 2))


def test_steps_added_one_by_one_make_the_tree_of_their_rollout():
    looped, forest = walk(0, 1, 0, 1, 1, 2), MCTSForest()
    for step in looped:
        forest.add(step)
    forest.extend(looped)
    assert shape_of(forest.get_tree(at(0))) == (steps_of(looped), [])


def test_numbers_persist_through_forks_growth_and_saving(tmp_path):
    forest = forest_of(walk(0, 1, 2))
    leaf = forest.get_tree(at(0))
    leaf.visits, leaf.value, leaf.wins = 3, 0.5, torch.tensor(2)
    forest.extend(walk(*range(100)))
    leaf.count += 1
    forest.extend(walk(0, 1, 200))
    forest.dumps(tmp_path)
    forest = MCTSForest()
    forest.loads(tmp_path)
    found = [(v.visits, v.value, v.wins) for v in forest.get_tree(at(0)).vertices().values()]
    assert found == [(4, 0.5, 2), (4, 0.5, 2), (0, 0, 0)]
    forest.extend(walk(0, 300))
    assert forest.get_tree(at(0)).visits == 4
    for name, bad in (("visits", -1), ("value", math.nan)):
        with pytest.raises(ValueError, match=str(bad)):
            setattr(leaf, name, bad)


@pytest.mark.parametrize("order", [1, -1])
def test_an_observation_that_two_paths_reach_leads_to_the_one_that_goes_on(order):
    forest = forest_of(*[walk(0, 1, 3), walk(0, 2, 3, 4)][::order], walk(3, 4))
    assert len(forest) == 5
    assert shape_of(forest.get_tree(at(3))) == (steps_of(walk(3, 4)), [])


def test_an_inner_root_keeps_its_numbers_when_it_forks():
    forest = forest_of(walk(0, 1, 2))
    for _ in range(2):
        forest.get_tree(at(1)).visits += 1
    forest.extend(walk(1, 3))
    assert forest.get_tree(at(1)).visits == 2


def test_an_empty_forest_is_saved_with_its_keys():
    forest = MCTSForest()
    forest.load_state_dict(MCTSForest(action_keys=[("agent", "move")]).state_dict())
    assert forest.action_keys == [("agent", "move")]


def test_a_path_of_100_000_steps():
    steps = 100_000
    long = walk(0, 1).expand(steps).clone()
    long["observation"], long["next", "observation"] = (
        torch.arange(steps) % 7,
        torch.arange(1, steps + 1) % 7,
    )
    forest = forest_of(long, long[:50])
    assert (forest.get_tree(at(0)).rollout == long).all()
    tree = forest.get_tree(at(0), compact=False)
    (path,) = tree.valid_paths()
    assert len(path) == tree.max_length() == len(tree.edges()) == steps - 1
    assert (tree.rollout_from_path(path) == long).all()
    with pytest.raises(UsageError, match="too many to list"):
        tree.to_string()
    with pytest.raises(UsageError, match="100,000 vertices"):
        tree.plot()


def test_batches_episodes_and_padding():
    game = TicTacToe(5)
    padded = game.rollout(9, break_when_all_done=True)
    with Collector(game, frames_per_batch=10, total_frames=200) as collector:
        batches = list(collector)
    stream = torch.cat(batches, 1)
    episodes = [row[row["collector", "mask"]] for row in padded]
    forest = forest_of(padded, stream)
    ids = stream["collector", "traj_ids"]
    episodes += [stream[ids == i] for i in ids.unique()]
    moves = {tuple(own["action"][: t + 1].tolist()) for own in episodes for t in range(len(own))}
    assert len(forest) == len(moves)
    tree = forest_of(*batches).get_tree(game.reset()[0])
    for path in tree.valid_paths():
        steps = tree.rollout_from_path(path)
        assert torch.equal(steps["observation"][1:], steps["next", "observation"][:-1])


def test_keys_of_an_env_with_several_agents():
    env = make_env("pettingzoo/mpe2.simple_spread_v4")
    data, forest = env.rollout(4), MCTSForest(device="cpu")
    forest.get_keys_from_env(env)
    forest.extend(data)
    assert forest.action_keys == [("agent", "action")]
    tree = forest.get_tree(data[0])
    assert (tree.rollout == data).all()
    assert tree.rollout["agent"].shape == (4, 3)
    assert tree.node_data["agent"].shape == (3,)


def test_only_the_chosen_keys_tell_steps_apart():
    def noisy(zero):
        data = walk(0, 1).set("text", "free").set("noise", torch.randn(1, 2).bfloat16())
        return data.set("x", torch.tensor([zero])).set(("next", "x"), torch.tensor([math.nan]))

    forest, first = (
        MCTSForest(observation_keys="x", reward_keys=[], excluded_keys=["text"]),
        noisy(0.0),
    )
    forest.extend(first)
    forest.extend(noisy(-0.0).set(("next", "reward"), torch.ones(1, 1)))
    assert len(forest) == 1
    assert torch.equal(forest.get_tree(first).rollout["noise"], first["noise"])


def test_what_goes_in_and_what_comes_out_are_copies():
    data = walk(0, 1)
    forest = forest_of(data)
    data["action"] += 1
    forest.get_tree(at(0)).rollout["action"] += 1
    assert forest.get_tree(at(0)).rollout["action"] == 1


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda f: f.get_tree(at(99)), UsageError, 'unknown root: no step .* "observation"'),
        (lambda f: MCTSForest().get_tree(at(0)), UsageError, "unknown root"),
        (lambda f: f.get_tree(TensorDict()), SpecError, 'needs the tensor "observation"'),
        (lambda f: f.get_tree(at(0.0)), SpecError, "float32 .* but the forest holds torch.int64"),
        (lambda f: f.get_tree(walk(0, 1, 2)), UsageError, "a root is one step"),
        (lambda f: f.extend(walk(8, 9).exclude("action")), SpecError, 'needs the tensor "action"'),
        (lambda f: forest_of(walk(8, 9).exclude(("next", "reward"))), SpecError, '"reward"'),
        (lambda f: f.extend(walk(8, 9).set("x", torch.ones(1))), SpecError, 'have no "x"'),
        (lambda f: forest_of(walk(8, 9).set("x", "text")), SpecError, "only tensors"),
        (lambda f: f.extend(walk(8, 9)[0]), UsageError, "add takes a single step"),
        (lambda f: f.add(walk(8, 9)), UsageError, "use extend"),
        (lambda f: f.extend({}), TypeError, "not a dict"),
        (lambda f: setattr(f, "action_keys", ["x"]), UsageError, "cannot change"),
        (lambda f: f.load_state_dict({"version": 2}), UsageError, "upgrade canter"),
        (lambda f: f.load_state_dict({}), UsageError, "not the state of a forest"),
    ],
)
def test_mistakes_are_named_and_change_nothing(forked, call, error, text):
    before = forked.to_string(at(0)), len(forked)
    with pytest.raises(error, match=text):
        call(forked)
    assert (forked.to_string(at(0)), len(forked)) == before


def test_a_forest_saved_in_version_1_loads(forked):
    forest = MCTSForest()
    forest.loads(ROOT / "tests/fixtures/forest-v1")
    assert shape_of(forest.get_tree(at(0))) == shape_of(forked.get_tree(at(0)))
    assert (forest.get_tree(at(0)).visits, forest.get_tree(at(0)).value) == (3, 0.5)


def test_a_plot_has_a_label_for_each_vertex(forked, tmp_path):
    from matplotlib import pyplot

    tree = forked.get_tree(at(0))
    tree.visits = 2
    labels = [text.get_text() for text in tree.plot().axes[0].texts]
    assert labels == ["1 2  n=2 v=0.00", "3 4", "5", "6", "7"]
    tree.plot(make_labels=lambda vertex: r"$\nonsense$").savefig(tmp_path / "tree.png")
    pyplot.close("all")
