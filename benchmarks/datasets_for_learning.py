"""The datasets of the learning table. Each function writes one, and returns its mean return."""

import tempfile


def swing_up(observation):
    """A controller for Pendulum: it pumps energy in, and balances near the top."""
    cos, sin, speed = observation.unbind(-1)
    pump = -speed.sign() * (speed.square() / 2 + 15 * (cos - 1))
    hold = -10 * sin.atan2(cos) - 2 * speed
    return hold.where(cos > 0.85, pump).clamp(-2, 2).unsqueeze(-1)


def mixed_swings(name):
    """50 episodes each in which 100%, 60% and 10% of the controller's actions are random."""
    import torch

    from canter.collectors import Collector
    from canter.data import write_minari
    from canter.envs import GymEnv

    torch.manual_seed(0)
    batches = []
    for seed, chance in enumerate((1.0, 0.6, 0.1)):

        def policy(td, chance=chance):
            random = torch.rand(()) < chance
            action = 4 * torch.rand(1) - 2 if random else swing_up(td["observation"])
            return td.set("action", action)

        env = GymEnv("Pendulum-v1")
        with Collector(env, policy, frames_per_batch=10_000, compile_policy=False) as collector:
            collector.set_seed(seed)
            batches.append(collector.next())
    write_minari(name, batches, env_id="Pendulum-v1")
    return sum(batch["next", "reward"].sum().item() for batch in batches) / 150


def half_trained(env, frames, episodes):
    """Episodes of PPO after so many frames, with actions that are drawn as in training."""

    def write(name):
        from canter.trainers import PPOTrainer, collect_dataset

        with tempfile.TemporaryDirectory() as out:
            with PPOTrainer(
                env, total_frames=frames, num_threads=1, out=out, progress=False
            ) as run:
                run.train()
            return collect_dataset(out, name, episodes, explore=True).mean_return

    return write


DATASETS = {
    "pendulum/mixed-v0": mixed_swings,
    "hopper/half-v0": half_trained("Hopper-v5", 150_000, 200),
    "cartpole/half-v0": half_trained("CartPole-v1", 10_000, 200),
}
