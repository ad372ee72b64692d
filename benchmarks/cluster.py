"""Collection on Ray, on a cluster of this machine alone.

scaling: frames per second from a simulator that waits 10 ms a step, by the number of actors.
cost:    the driver's CPU time for a batch and for learning, and the limits that follow from it.
learn:   PPO and SAC on two nodes, of which one is killed halfway.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from common import header, row
from tensordict.nn import TensorDictModule

from canter.distributed import RayCollector
from canter.envs import GymWrapper
from canter.modules import MLP
from canter.trainers import PPOTrainer, SACTrainer

STEPS, WAIT, LINK = 100, 0.01, 1.25e9  # from an actor in a batch; seconds a step; bytes a second
NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
PACKAGES = ("torch", "ray")


@contextlib.contextmanager
def private_cluster(cpus):
    """It listens on loopback only, and contacts nothing outside this machine."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="")
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=cpus, _system_config={"worker_niceness": 0}, **NODE)
            ray.init(cluster.address, logging_level="warning")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


class Simulator(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, wait, pixels=False):
        shape, dtype = ((4, 84, 84), np.uint8) if pixels else ((17,), np.float32)
        self.observation_space, self.wait = gymnasium.spaces.Box(0, 255, shape, dtype), wait
        self.observation = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation, {}

    def step(self, action):
        if self.wait:
            time.sleep(self.wait)
        self.t += 1
        return self.observation, 1.0, False, self.t == 1000, {}


def measured(actors, sync, rounds, wait=WAIT, pixels=False):
    """For one actor's part of a batch: the seconds, the driver's CPU seconds, and the bytes."""
    network = MLP(17, 6, num_cells=[64, 64], activate_last_layer=True)
    with RayCollector(
        lambda: GymWrapper(Simulator(wait, pixels)),
        None if pixels else TensorDictModule(network, ["observation"], ["action"]),
        num_workers=actors,
        sync=sync,
        compile_policy=False,
        frames_per_batch=STEPS * (actors if sync else 1),
    ) as collector:

        def run(rounds):
            for _ in range(rounds * (1 if sync else actors)):
                batch = collector.next()
                collector.update_policy_weights_()
            return batch

        run(2)
        collector.reset()  # waits for the batches under way
        run(1)  # and takes them, so that none has a head start
        wall, cpu = time.perf_counter(), time.process_time()
        batch = run(rounds)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall / rounds / actors, cpu / rounds / actors, batch.bytes() * STEPS / batch.numel()


def scaling(args):
    header("Mode", "Actors", "Frames/s", "Efficiency", "Driver CPU a part", packages=PACKAGES)
    with private_cluster(max(args.actors)):
        for mode in args.modes:
            alone = None
            for actors in sorted({1, *args.actors}):
                wall, cpu, _ = measured(actors, mode == "sync", 15)
                alone = alone or wall
                efficiency = f"{alone / wall / actors:.0%}"
                row(mode, actors, f"{STEPS / wall:,.0f}", efficiency, f"{cpu * 1e3:.1f} ms")


def learning_cost(algorithm, **settings):
    """CPU seconds that the learner spends on a frame, after the first batches."""
    marks = []
    with algorithm(lambda: Simulator(0), progress=False, compile=False, **settings) as trainer:
        for event in ("batch", "update"):
            trainer.add_hook(event, lambda _: marks.append(time.process_time()))
        trainer.train()
    spent = np.diff(marks)[::2]
    return np.median(spent[len(spent) // 2 :]) / trainer.config.frames_per_batch


def cost(args):
    columns = ("Limit", "Cost a frame", "Frames/s, estimated", "Actors, estimated")
    header(*columns, packages=PACKAGES)

    def limit(name, seconds, cost=None):
        cost = cost or f"{seconds * 1e6:,.0f} us"
        row(name, cost, f"{1 / seconds:,.0f}", f"{WAIT / seconds:,.1f}")

    limit("SAC's updates", learning_cost(SACTrainer, total_frames=256, warmup_frames=64))
    limit("PPO's updates", learning_cost(PPOTrainer, total_frames=6 * 2048))
    with private_cluster(2):
        for name, pixels in (("17 numbers", False), ("4x84x84 pixels", True)):
            _, cpu, size = measured(2, True, 100, 0, pixels)
            limit(f"Receiving, {name}", cpu / STEPS)
            limit(f"10 Gbit/s, {name}", size / STEPS / LINK, f"{size / STEPS:,.0f} bytes")


def learn(args):
    header(
        "Algorithm", "Env", "Frames", "ray.max_lag", "Episodes cut off", "Return", packages=PACKAGES
    )
    runs = [
        (PPOTrainer, "CartPole-v1", 100_000, 0),
        (PPOTrainer, "CartPole-v1", 100_000, 4),
        (SACTrainer, "Pendulum-v1", 10_000, 1),
    ]
    with private_cluster(2) as cluster:
        for run in runs:
            row(run[0].__name__.removesuffix("Trainer"), *run[1:], *survive(cluster, *run))


def survive(cluster, algorithm, env, frames, lag):
    import ray

    held = ray.util.placement_group([{"CPU": 1}])  # so that the head has room for only one worker
    held.wait(60)
    nodes, padding = [cluster.add_node(num_cpus=1, **NODE)], []
    settings = {"total_frames": frames, "num_workers": 2, "compile": False, "progress": False}
    with algorithm(env, ray={"address": "auto", "max_lag": lag}, **settings) as trainer:
        ray.util.remove_placement_group(held)

        def watch(trainer):
            padding.append(int((~trainer.batch["collector", "mask"]).sum()))
            if nodes and trainer.frames >= frames / 2:
                cluster.remove_node(nodes.pop(), allow_graceful=False)

        trainer.add_hook("batch", watch)
        trainer.train()
        return sum(padding), f"{trainer.evaluate().mean_return:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["scaling", "cost", "learn"])
    parser.add_argument("--actors", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--modes", nargs="+", choices=["sync", "async"], default=["sync", "async"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    {"scaling": scaling, "cost": cost, "learn": learn}[args.what](args)
