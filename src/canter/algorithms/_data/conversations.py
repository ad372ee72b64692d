"""Conversations of a language model, from prompts."""

import hashlib
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, SupportsFloat

import torch
from pydantic import BeforeValidator, Field
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._config.base import Code
from canter._config.user_code import load
from canter._errors import UsageError
from canter._keys import MASK
from canter._llm import pretrained
from canter._llm.env import ChatEnv
from canter._llm.loss import GRPOLoss
from canter._llm.policy import ChatPolicy
from canter._llm.prompts import Prompts, Row, read_rows
from canter._llm.tokens import counted
from canter._sources.evaluation import Evaluation
from canter._trees import Options, Saved, State
from canter.algorithms._configs import RunConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms._state import AlgorithmState, stateful_parts
from canter.algorithms.base import Algorithm, DataSource, metrics_of
from canter.collectors import Collector
from canter.envs import ExplorationType, set_exploration_type


def _pretrained(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return pretrained.located(value)
    if value is not None and not hasattr(value, "save_pretrained"):
        raise ValueError("it must be a name, a folder, or an object of transformers or peft")
    return value


def _several(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.strip("[]").split(",") if name.strip()]
    return [value] if callable(value) else value


Pretrained = Annotated[Any, BeforeValidator(_pretrained)]
Functions = Annotated[tuple[Code, ...], BeforeValidator(_several)]


class ConversationsConfig(RunConfig):
    """The settings for a language model. A frame is one conversation."""

    model: Pretrained = None
    """A name on the Hugging Face Hub, or a folder."""
    tokenizer: Pretrained = None
    """A name or a folder, if it is not the model's."""
    trust_remote_code: bool = False
    """Allow the model to run the code that comes with it."""
    reward: Functions = ()
    """One or more functions, as file.py:name, whose results are added up."""
    tools: Functions = ()
    """Functions that the model may call."""
    parse_tool_calls: Code = None
    """Finds the calls in a reply, if they are not JSON between <tool_call> tags."""
    template_kwargs: Options = Field(default_factory=dict)
    """Arguments for the chat template, as in `template_kwargs.enable_thinking=false`."""
    held_out: int = Field(0, ge=0)
    """How many prompts, from the end, are kept for evaluations and never trained on."""
    total_frames: int = Field(6400, ge=1, le=10**13)
    """Conversations to train on, rounded up to whole batches."""
    num_prompts: int = Field(8, ge=1)
    """Prompts in each batch."""
    group_size: int = Field(8, ge=2)
    """Conversations from each prompt."""
    max_turns: int | None = Field(None, ge=1)
    """The most replies in a conversation. By default 4 with tools, and else 1."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The most that the model reads before a reply. By default 1,024, or what it has room for."""
    max_new_tokens: int = Field(256, ge=1)
    """The most tokens of a reply."""
    temperature: float = Field(1.0, gt=0)
    """What the logits are divided by."""
    top_k: int | None = Field(None, ge=1)
    """Draw from only so many of the likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from only the likeliest tokens that make up this probability."""
    lora: int = Field(0, ge=0, le=4096)
    """The rank of an adapter to train. With 0, the whole model is trained."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What to compute in. By default float32, unless a model is passed that is bfloat16."""
    lr: float = Field(1e-6, gt=0, le=10)
    """Adam's learning rate. With `lora`, the default is 1e-5."""
    num_threads: int = Field(0, ge=0, le=1024)
    """Torch's threads. With 0, as many as it has now."""


class Conversations(DataSource):
    """A batch is one whole conversation from each of `group_size` copies of each prompt.

    A checkpoint has only the weights that change, and a saved policy is a folder for transformers.
    """

    config_type = ConversationsConfig
    config: ConversationsConfig
    policy: ChatPolicy
    collector: "_Collector"

    def __init__(self, kind: type[Algorithm], env: Prompts, config: RunConfig) -> None:
        super().__init__(kind, "", config)
        self.rows, self.env_name = read_rows(env), None
        if isinstance(env, str | os.PathLike):
            self.env_name = str(Path(env).expanduser().resolve())
        self._description: dict[str, SupportsFloat] = {}

    def resolve_config(self) -> None:
        config, count = self.config, len(self.rows)
        if config.held_out >= count:
            raise UsageError(f"held_out={config.held_out} leaves none of the {count} prompts")
        config = config._with_defaults({"lr": 1e-5} if config.lora else {})
        self.config = config._updated(
            {"num_threads": config.num_threads or torch.get_num_threads()}
        )

    def build(self) -> None:
        config = self.config
        if config.model is None or not config.reward or None in config.reward:
            raise UsageError("model and reward must be given")
        self._options: Options = {
            "reward": [*map(load, config.reward)],
            "tools": [*map(load, config.tools)],
            "parse_tool_calls": config.parse_tool_calls and load(config.parse_tool_calls),
            "max_turns": config.max_turns,
            "max_prompt_tokens": config.max_prompt_tokens,
            "template_kwargs": config.template_kwargs,
            "device": config.device,
        }
        self.algorithms = [algorithm := self.kind(config, EnvSpecs({}, {}))]
        if not isinstance(algorithm.policy, ChatPolicy):
            raise UsageError(f"the policy of {self.name} must be a ChatPolicy")
        self.policy = algorithm.policy

    def start(self) -> None:
        config, rows, (algorithm,) = self.config, self.rows, self.algorithms
        losses = [x for x in stateful_parts(algorithm).values() if isinstance(x, GRPOLoss)]
        reference = next((x.reference for x in losses if x.kl_coeff), None)
        self._trained = _Trained(self.policy, reference)
        split = len(rows) - config.held_out
        env = self._env(rows[:split], config.num_prompts, config.group_size)
        tests = rows[split:] or rows[: env.batch_size[0]]
        self._eval_env = self._env(tests, min(len(tests), env.batch_size[0]), 1, shuffle=False)
        self.collector = _Collector(
            env, self.policy, frames_per_batch=env.batch_size[0], total_frames=config.total_frames
        )
        self.collector.set_seed(config.seed)
        state = AlgorithmState(algorithm, saved_elsewhere=[self.policy, *losses])
        self.parts = {"policy": self._trained, "algorithm": state}

    def _env(self, rows: list[Row], prompts: int, group_size: int, shuffle: bool = True) -> ChatEnv:
        sizes: dict[str, Any] = {"num_prompts": prompts, "group_size": group_size}
        return ChatEnv(rows, self.policy, **self._options, **sizes, shuffle=shuffle)

    def record(self, batch: TensorDictBase, frames: int) -> None:
        real, last = batch[MASK], batch["next"][:, -1]  # padding repeats a conversation's end
        tokens = batch["action_length"][real].sum()
        out = {
            "return": batch["next", "reward"].sum() / len(batch),
            "length": real.sum() / len(batch),
            "episodes": frames,
            "tokens": tokens / len(batch),
            "truncated": last["truncated"].float().mean(),
            "entropy": -batch["action_log_prob"][real].sum() / tokens,
        }
        if self.config.tools:
            out["tool_errors"] = last["tool_errors"].float().mean()
        if len(rewards := self.collector.env._rewards) > 1:
            names = [reward.name for reward in rewards]
            for index, (name, score) in enumerate(zip(names, last["scores"].mean(0), strict=True)):
                out[f"reward/{name}{f'_{index}' * (names.count(name) > 1)}"] = score
        self._description = out

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        (algorithm,) = self.algorithms
        metrics = metrics_of(algorithm.update(algorithm.prepare(batch)))
        progress = min(frames / self.config.total_frames, 1)
        return self._description | metrics | metrics_of(algorithm.anneal(progress))

    def evaluate(self, policy: nn.Module, episodes: int | None, seed: int) -> Evaluation:
        """Answer the held-out prompts, or the first `episodes` of them, with no sampling."""
        env, count = self._eval_env, len(self._eval_env._rows)
        count = count if episodes is None else counted("episodes", episodes, count)
        returns: list[float] = []
        lengths: list[int] = []
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            env.set_seed(0)  # back to the first prompt
            while len(returns) < count:
                batch = env.rollout(env.max_turns, policy, break_when_all_done=True)
                returns += batch["next", "reward"].sum((1, 2)).tolist()
                lengths += batch[MASK].sum(1).tolist()
        return Evaluation(statistics.fmean(returns[:count]), returns[:count], lengths[:count])

    def weights(self) -> dict[str, Tensor]:
        return self._trained.state_dict()["weights"]

    def save_policy(self, weights: Mapping[str, Tensor], folder: Path, name: str) -> None:
        pretrained.save(self.policy.model, self.policy.tokenizer, folder / name, weights)

    def close(self) -> None:
        self._eval_env.close()


class _Collector(Collector):
    """Conversations are padded to the longest."""

    env: ChatEnv

    def _batch(self) -> TensorDictBase:
        stream = self._stream
        with set_exploration_type(self.exploration_type):
            stream.restart()
            return stream.tensordict(stream.run(self.env.max_turns, self._acting, "all"))


class _Trained:
    """The weights that change. A checkpoint has only a fingerprint of those that the run loads."""

    def __init__(self, policy: ChatPolicy, reference: ChatPolicy | None) -> None:
        model = policy.model
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # An adapter's start may be random, and is small. So it is stored, where the KL needs it.
        self.reference: dict[str, Tensor] = {}
        if reference is not None and pretrained.has_adapter(model):
            self.reference = {name: reference.model.get_parameter(name) for name in self.parameters}
        needs_start = reference is not None and not self.reference
        digest = hashlib.sha256()
        for name, parameter in model.named_parameters():
            if needs_start or name not in self.parameters:
                sample = parameter.detach().flatten()[:: parameter.numel() // 251 + 1]
                digest.update(sample.float().cpu().numpy().tobytes())
        self.start = digest.hexdigest()

    def state_dict(self) -> State:
        weights = {name: p.detach() for name, p in self.parameters.items()}
        return {"start": self.start, "weights": weights, "reference": dict(self.reference)}

    @torch.no_grad()
    def load_state_dict(self, state: Saved) -> None:
        weights: dict[str, Tensor] = state["weights"]
        shapes = [{k: x.shape for k, x in own.items()} for own in (weights, self.parameters)]
        if state["start"] != self.start or shapes[0] != shapes[1]:
            raise UsageError("the model is not the one that this run started from")
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])
        for name in self.reference.keys() & state.get("reference", {}).keys():
            self.reference[name].copy_(state["reference"][name])
