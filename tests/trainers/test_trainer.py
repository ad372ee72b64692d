import pytest
import torch
from toys import counting, discrete_actor

from canter._sources.episodes import EpisodeLog, ReturnScaler
from canter.collectors import Collector
from canter.envs import GymEnv, SerialEnv, TransformedEnv, VecNorm
from canter.trainers import Trainer, evaluate


def test_hooks_run_in_order_and_can_stop_the_loop():
    events = []
    trainer = Trainer(
        Collector(counting, frames_per_batch=4, total_frames=16),
        lambda batch: events.append(len(batch)) or {"noise": torch.rand(())},
    )
    for event in ("start", "update", "end"):
        trainer.add_hook(event, lambda t, event=event: events.append(f"{event} {t.frames}"))
    trainer.add_hook("batch", lambda t: setattr(t, "batch", t.batch[:1]), every=6)
    trainer.add_hook("update", lambda t: t.frames == 8 and t.stop())
    before = torch.get_rng_state()
    assert trainer.train().keys() == {"frames", "seconds", "noise"}
    assert events == ["start 0", 4, "update 4", 1, "update 8", "end 8"]
    assert trainer.train()["frames"] == 16
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match='nearest is "update"'):
        trainer.add_hook("updated", print)
    with pytest.raises(ValueError, match="there are start, batch, update, end"):
        trainer.add_hook("step", print)


@pytest.mark.parametrize(("episodes", "mean"), [(4, 5), (3, 11 / 3), (1, 1)])
def test_evaluation_does_not_favour_short_episodes(episodes, mean):
    env = SerialEnv(2, counting, create_env_kwargs=[{"length": 1}, {"length": 9}])
    result = evaluate(None, env, episodes)
    assert result.mean_return == pytest.approx(mean)
    assert result.returns == result.lengths
    assert len(result.returns) == episodes


def test_evaluation_changes_nothing_and_repeats():
    env = TransformedEnv(
        GymEnv("CartPole-v1", categorical_action_encoding=True), VecNorm("observation")
    )
    actor = discrete_actor()
    before = torch.get_rng_state()
    assert evaluate(actor, env, 3, seed=1) == evaluate(actor, env, 3, seed=1)
    assert (actor.training, env.transform.training, env.transform.moments[0].count) == (
        True,
        True,
        0,
    )
    assert torch.equal(before, torch.get_rng_state())


def test_an_endless_episode_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut off"):
        assert evaluate(None, counting(10**9), 2, max_steps=70).lengths == [70, 70]


@pytest.mark.parametrize("pieces", [1, 2, 4])
def test_the_return_normaliser_starts_each_episode_from_zero(pieces):
    scaler, ended = ReturnScaler((1, 1), gamma=0.5), torch.tensor([[False, True, False, True]])
    for part in ended.chunk(pieces, 1):
        scaled = scaler(torch.ones(*part.shape, 1), part)
    assert [x.item() for x in scaler.moments.buffers()] == pytest.approx([4, 1.25, 0.0625])
    assert scaled[0, -1].item() == pytest.approx(4)


def test_episodes_are_summed_across_batches_and_lost_ones_left_out():
    log, no = EpisodeLog(2), torch.zeros(2, 2, dtype=torch.bool)
    reward = torch.tensor([[1.0, 2.0], [10.0, 20.0]])
    assert log.add(reward, no, None) == []
    ended, real = (
        torch.tensor([[True, True], [False, True]]),
        torch.tensor([[True, False], [True, True]]),
    )
    assert log.add(reward, ended, real) == [(0, 4, 3), (1, 60, 4)]
    assert log.metrics() == {"episodes": 2, "return": 32, "length": 3.5}
