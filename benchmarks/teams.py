"""BenchMARL's MAPPO and QMIX, with its default settings, on the envs of the table of teams.

python benchmarks/teams.py [--seeds N] [WORD ...]

It runs in an environment of its own, without canter, and adds its runs to learning.jsonl. The
envs, the frames, the one thread and the final 100 episodes are those of canter's rows.
"""

import argparse
import functools
import tempfile
import time

import torch
from benchmarl.algorithms import MappoConfig, QmixConfig
from benchmarl.environments import PettingZooTask, VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig
from common import remembered
from learning_rows import RESULTS, ROWS, SPREAD, TEAM_FRAMES
from mpe2 import simple_spread_v4
from torchrl.envs import ExplorationType, PettingZooWrapper, set_exploration_type

EPISODES = 100


def spread(num_envs, continuous_actions, seed, device):
    """BenchMARL's own is the version before, which PettingZoo no longer has."""
    return lambda: PettingZooWrapper(
        simple_spread_v4.parallel_env(), return_state=True, categorical_actions=True, seed=seed
    )


def task_of(env):
    """BenchMARL's task, with the simulator's own defaults, which canter's rows have."""
    if env == "vmas/navigation":
        return VmasTask.NAVIGATION.get_from_yaml(), {"n_agents": 4}
    if env == "vmas/balance":
        return VmasTask.BALANCE.get_from_yaml(), {"n_agents": 3}
    assert env == SPREAD
    task = PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
    task.get_env_fun = spread
    return task, {"max_cycles": 25}


def mean_return(experiment):
    """Of the agents, over episodes without exploration."""
    returns, (group,) = [], experiment.group_map
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        while len(returns) < EPISODES:
            steps = experiment.test_env.rollout(
                experiment.max_steps, experiment.policy, break_when_any_done=False
            )["next"]
            for own in steps.reshape(-1, steps.shape[-1]):
                end = int(own["done"].flatten().nonzero()[0])
                returns.append(own[group, "reward"][: end + 1].sum(0).mean().item())
    return sum(returns) / len(returns)


def run(row, seed):
    task, keywords = task_of(row.env)
    task.config |= keywords
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames, config.evaluation_episodes = TEAM_FRAMES, EPISODES
    config.prefer_continuous_actions = row.env != SPREAD
    config.loggers, config.evaluation, config.create_json = [], False, False
    algorithm = {"mappo": MappoConfig, "qmix": QmixConfig}[row.algorithm].get_from_yaml()
    with tempfile.TemporaryDirectory() as config.save_folder:
        began = time.process_time()
        experiment = Experiment(task, algorithm, MlpConfig.get_from_yaml(), seed, config)
        close, experiment.close = experiment.close, lambda: None  # the score needs its test env
        experiment.run()
        seconds, score = time.process_time() - began, mean_return(experiment)
        close()
    found = {"frames": experiment.total_frames, "seconds": round(seconds, 1), "cores": 1}
    return found | {"score": round(score, 3)}


def main(words, seeds):
    torch.set_num_threads(1)
    rows = [row for row in ROWS if row.peer and all(word in str(row).split() for word in words)]
    for seed in range(seeds):
        for row in rows:
            found = remembered(RESULTS, f"{row} {seed}", functools.partial(run, row, seed))
            print(f"{row} seed={seed}: {found['score']} in {found['seconds']} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
