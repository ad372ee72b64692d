"""PPO on CartPole from canter's parts."""

import argparse

import torch
from tensordict.nn import TensorDictModule

from canter.collectors import Collector
from canter.envs import GymEnv, RewardSum, SerialEnv, TransformedEnv
from canter.modules import MLP, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE
from canter.trainers import Learner, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--frames", type=int, default=100_000)
args = parser.parse_args()

torch.manual_seed(0)


def make_env():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


env = TransformedEnv(SerialEnv(16, make_env), RewardSum())
env.set_seed(0)
inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.n

actor = ProbabilisticActor(
    TensorDictModule(MLP(inputs, actions, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]))

collector = Collector(env, actor, frames_per_batch=1024, total_frames=args.frames)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
loss = ClipPPOLoss(actor, critic, entropy_coeff=0.0, normalize_advantage=True)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(collector))
learner = Learner(loss, optimizer, max_grad_norm=0.5)

for index, batch in enumerate(collector):
    learner.fit(advantage(batch), epochs=4, minibatch_size=256)
    schedule.step()
    returns = batch["next", "episode_reward"][batch["next", "done"]]
    if index % 10 == 0 and len(returns):
        print(f"{collector.frames:7d} frames, return {returns.mean():.0f}")
collector.shutdown()

print("mean return", evaluate(actor, make_env, episodes=10, seed=1).mean_return)
