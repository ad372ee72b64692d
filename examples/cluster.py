"""PPO on a slow simulator, with its workers on Ray. Without --address, it starts a private Ray."""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import gymnasium

from canter.trainers import PPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--address", help="the head of your cluster, as HOST:PORT")
parser.add_argument("--workers", type=int, default=8)
parser.add_argument("--frames", type=int, default=30_000)
args = parser.parse_args()


class SlowCartPole(gymnasium.Wrapper):
    """Takes 10 ms a step, as a simulator in another program might."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


@contextlib.contextmanager
def private_ray(cpus):
    """A Ray that listens on loopback only, and contacts nothing outside this machine."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or it asks which cloud it is in
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="",
        )
        import ray  # it reads those settings now

        ray.init("local", num_cpus=cpus, include_dashboard=False)
        try:
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()


cluster = contextlib.nullcontext(args.address) if args.address else private_ray(args.workers)
with (
    cluster as address,
    PPOTrainer(
        SlowCartPole,
        total_frames=args.frames,
        frames_per_batch=128 * args.workers,
        num_envs=args.workers,
        num_workers=args.workers,
        ray={"address": address, "max_lag": 1},
    ) as trainer,
):
    metrics = trainer.train()
print(f"{metrics['frames'] / metrics['seconds']:.0f} frames/s, where one env gives under 100")
print(f"mean return of the last episodes: {metrics['return']:.1f}")
