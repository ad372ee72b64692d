import json

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from data.replay_buffers.steps import assert_same, episodes
from minari.data_collector import EpisodeBuffer

import canter.data as cd
from canter._errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
ID = "tests/walk-v0"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def create(lengths, observe=lambda x: x, space=None):
    """Write with Minari itself, and return the episodes."""
    rng = np.random.default_rng(0)
    buffers = [
        EpisodeBuffer(
            observations=observe(rng.random((n + 1, 3))),
            actions=rng.integers(4, size=n),
            rewards=rng.random(n),
            terminations=(np.arange(n) == n - 1) & (i % 2 == 0),
            truncations=(np.arange(n) == n - 1) & (i % 2 == 1),
            infos={},
        )
        for i, n in enumerate(lengths)
    ]
    space = space or gym.spaces.Box(0, 1, (3,), np.float64)
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(4)}
    minari.create_dataset_from_buffers(ID, buffers, **spaces)
    return buffers


@pytest.mark.parametrize("lengths", [[1], [4], [3, 1, 5]])
def test_loaded_values_equal_the_written_ones(lengths):
    written = create(lengths)
    dataset = cd.MinariExperienceReplay(ID, 8)
    assert dataset.action_space == gym.spaces.Discrete(4)
    assert dataset.sample().shape == (8,)
    for number, (rows, episode) in enumerate(zip(dataset[:].split(lengths), written, strict=True)):
        outcome = {
            "observation": episode.observations[1:],
            "reward": episode.rewards[:, None],
            "done": (episode.terminations | episode.truncations)[:, None],
            "terminated": episode.terminations[:, None],
            "truncated": episode.truncations[:, None],
        }
        assert_same(rows["next"].to_dict(), {k: torch.tensor(v) for k, v in outcome.items()})
        assert_same(rows["observation"], torch.tensor(episode.observations[:-1]))
        assert_same(rows["action"], torch.tensor(episode.actions))
        assert rows["episode"].tolist() == [number] * len(rows)


def test_dict_tuple_and_text_observations():
    box = gym.spaces.Box(0, 1, (3,), np.float64)
    space = gym.spaces.Dict(pair=gym.spaces.Tuple([box, box]), text=gym.spaces.Text(4))
    (episode,) = create([2], lambda x: {"pair": (x, x / 2), "text": ["a", "b", "c"]}, space)
    rows = cd.MinariExperienceReplay(ID)[:]
    assert rows["next", "observation", "text"] == ["b", "c"]
    assert rows["observation", "pair", "1"].tolist() == episode.observations["pair"][1][:2].tolist()


def test_a_dataset_takes_any_sampler_and_storage():
    create([3, 1, 5])
    options = {"sampler": cd.SliceSampler(slice_len=4), "storage": cd.LazyMemmapStorage(9)}
    dataset = cd.MinariExperienceReplay(ID, 40, compact=True, **options)
    assert set(dataset.sample()["episode"].tolist()) == {2}
    with pytest.raises(UsageError, match="max_size>=9"):
        cd.MinariExperienceReplay(ID, storage=cd.LazyTensorStorage(8))


def test_a_missing_dataset_names_the_nearest():
    create([2])
    with pytest.raises(UsageError, match=f'the nearest is "{ID}"; canter does not download'):
        cd.MinariExperienceReplay("tests/wolk-v0", download=True)
    with pytest.raises(UsageError, match="not a Minari id"):
        cd.MinariExperienceReplay("../walk")


def test_a_truncated_dataset_is_refused(home):
    create([3, 3])
    file = home / ID / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"cannot read the dataset.*truncated"):
        cd.MinariExperienceReplay(ID)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda about: about.update(total_steps=4), "6 of its 4 steps"),
        (lambda about: about.pop("action_space"), "lacks the observation and action spaces"),
    ],
)
def test_altered_metadata_is_refused(home, spoil, message):
    create([3, 3])
    file = home / ID / "data" / "metadata.json"
    spoil(about := json.loads(file.read_text()))
    file.write_text(json.dumps(about))
    with pytest.raises(UsageError, match=message):
        cd.MinariExperienceReplay(ID)


def rollout(*lengths, **options):
    data = episodes(*lengths, width=2, **options)
    return data.set("action", data["code"])


@pytest.mark.parametrize("ids", [True, False])
def test_minari_reads_batches_that_we_wrote(ids):
    second = torch.cat([rollout(2, first=5, end="truncated"), rollout(4, first=6, end=None)])
    data = torch.stack([rollout(5, 1), second])
    cd.write_minari(ID, (data if ids else data.exclude("collector")).split(2, -1))
    found = {int(episode.actions[0]): episode for episode in minari.load_dataset(ID)}
    assert {code: len(episode) for code, episode in found.items()} == {0: 5, 100: 1, 500: 2, 600: 4}
    for code, episode in found.items():
        count, last = len(episode), np.arange(len(episode)) == len(episode) - 1
        assert episode.observations[:, 0].tolist() == list(range(code, code + count + 1))
        assert episode.rewards.tolist() == list(range(1, count + 1))
        assert episode.terminations.tolist() == (last & (code < 500)).tolist()
        assert episode.truncations.tolist() == (last & (code >= 500)).tolist()


def test_images_several_keys_and_padding_round_trip(tmp_path):
    data, pixels = rollout(4, end=None), torch.randint(256, (5, 40, 40, 3), dtype=torch.uint8)
    data.update({"pixels": pixels[:-1], "next": {"pixels": pixels[1:]}})
    data["collector", "mask"], data["action"] = torch.arange(4) < 3, data["action"] % 2
    root, keys = tmp_path / "elsewhere", ["observation", "pixels"]
    cd.write_minari(ID, data, root=root, observation_keys=keys, env_id="CartPole-v1")
    dataset = cd.MinariExperienceReplay(ID, root=root)
    assert dataset.env_id == "CartPole-v1"
    assert_same(dataset["next", "observation", "pixels"], pixels[1:4])
    assert_same(dataset["observation", "observation"], data["observation"][:3])


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        (rollout(4).exclude("action"), {}, 'lack "action"'),
        (rollout(4)[[0, 2, 3]], {}, "of the step before"),
        (rollout(4).set("action", torch.zeros(4)), {}, "wrong dtype"),
        (rollout(4), {"action_space": gym.spaces.Box(0, 1, (2,))}, "does not fit"),
    ],
)
def test_bad_rollouts_write_nothing(home, bad, options, message):
    with pytest.raises(UsageError, match=message):
        cd.write_minari(ID, [rollout(3, first=1), bad], **options)
    assert list(home.iterdir()) == []


def test_an_existing_dataset_is_not_overwritten():
    create([2])
    with pytest.raises(UsageError, match="already exists"):
        cd.write_minari(ID, rollout(3))
    assert len(cd.MinariExperienceReplay(ID)) == 2
