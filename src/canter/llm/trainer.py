"""The ready-made trainer for language models."""

import contextlib
import hashlib
import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import NonFiniteError, UsageError
from canter._keys import MASK
from canter._storage.generators import forked
from canter.collectors import Collector
from canter.envs import ExplorationType, set_exploration_type
from canter.llm import _pretrained
from canter.llm._backward import accumulate
from canter.llm._prompts import Prompts, Row, read_rows
from canter.llm._tokens import counted
from canter.llm.config import GRPOConfig
from canter.llm.env import ChatEnv
from canter.llm.loss import GRPOLoss
from canter.llm.policy import ChatPolicy
from canter.trainers._config.user_code import load
from canter.trainers._loops.recipe import Recipe, _threads, evaluation_seed
from canter.trainers.evaluation import Evaluation

# The keys of the config that are passed on under their own names.
_OF_POLICY = (
    *("model", "tokenizer", "max_new_tokens", "temperature", "top_k", "top_p", "lora"),
    *("gradient_checkpointing", "trust_remote_code", "device"),
)
_OF_ENV = ("max_turns", "max_prompt_tokens", "template_kwargs", "device")
_OF_LOSS = ("kl_coeff", "average", "normalize_advantage", "device")


class GRPOTrainer(Recipe):
    """Fine-tunes a language model on prompts: a list, or the path of a JSON Lines file.

    Keywords are those of `GRPOConfig`. With `out`, the run can be resumed by
    `canter.trainers.resume`, and `out/policy` is a folder that transformers or peft loads.

    >>> from canter.llm import GRPOTrainer
    >>> trainer = GRPOTrainer(
    ...     ["Name a colour."],
    ...     model="HuggingFaceTB/SmolLM2-135M-Instruct",
    ...     reward=lambda reply: -len(reply),
    ...     lora=4, max_new_tokens=2, num_prompts=1, group_size=2, total_frames=2, progress=False,
    ... )
    >>> trainer.train()["frames"]
    2
    """

    _algorithm = "grpo"
    _config_class = GRPOConfig
    _columns = ("tokens", "truncated", "entropy", "loss_objective", "clip_fraction", "grad_norm")

    policy: ChatPolicy
    _source: Any

    @classmethod
    def _open_source(cls, env: Prompts, config: Any) -> Any:
        return _Source(env)

    @classmethod
    def _settle(cls, config: Any, rows: Any) -> GRPOConfig:
        if config.held_out >= len(rows):
            raise UsageError(f"held_out={config.held_out} leaves none of the {len(rows)} prompts")
        config = config._with_defaults({"lr": 1e-5} if config.lora else {})
        return config._updated({"num_threads": config.num_threads or torch.get_num_threads()})

    def _assemble(self, rows: Any) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        config = self.config
        if config.model is None or not config.reward or None in config.reward:
            raise UsageError("model and reward must be given")
        self._functions: dict[str, Any] = {
            "reward": [*map(load, config.reward)],
            "tools": [*map(load, config.tools)],
            "parse_tool_calls": config.parse_tool_calls and load(config.parse_tool_calls),
        }
        dtype = config.dtype and getattr(torch, config.dtype)
        self.policy = ChatPolicy(**self._chosen(_OF_POLICY), dtype=dtype)
        clips = config.clip_low, config.clip_high
        self.loss = GRPOLoss(self.policy, clip_epsilon=clips, **self._chosen(_OF_LOSS))
        self._trained = _Trained(self.policy, self.loss.reference if config.kl_coeff else None)
        self.optimizer = torch.optim.Adam(self._trained.parameters.values(), config.lr, fused=True)

        split = len(rows) - config.held_out
        env = self._env(rows[:split], num_prompts=config.num_prompts, group_size=config.group_size)
        tests = rows[split:] or rows[: env.batch_size[0]]
        count = min(len(tests), env.batch_size[0])
        self._eval_env = self._env(tests, num_prompts=count, group_size=1, shuffle=False)
        collector = _Conversations(
            env, self.policy, frames_per_batch=env.batch_size[0], total_frames=config.total_frames
        )
        collector.set_seed(config.seed)
        return collector, self._learn, {"policy": self._trained, "optimizer": self.optimizer}

    def _chosen(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: getattr(self.config, key) for key in keys}

    def _env(self, rows: list[Row], **sizes: Any) -> ChatEnv:
        return ChatEnv(rows, self.policy, **self._functions, **self._chosen(_OF_ENV), **sizes)

    def _on_batch(self) -> None:
        self._description = self._described(self.batch)

    def _learn(self, batch: TensorDictBase) -> dict[str, Any]:
        config, parameters = self.config, list(self._trained.parameters.values())
        means = {"loss_objective": 0.0, "clip_fraction": 0.0, "grad_norm": 0.0}
        for _ in range(config.epochs):
            try:
                for part in self.loss.micro_batches(batch, config.micro_batch_size):
                    out = self.loss(part)
                    accumulate(out["loss_objective"] + out.get("loss_kl", 0))
                    for name, value in out.items():
                        means[name] = means.get(name, 0) + value.detach() / config.epochs
                norm = nn.utils.clip_grad_norm_(parameters, config.max_grad_norm).item()
                if not norm < float("inf"):
                    raise NonFiniteError(
                        f"the gradient at {self.frames:,} frames is not finite, and was not "
                        "applied; try a lower learning rate"
                    )
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
            means["grad_norm"] += norm / config.epochs
        return self._description | means

    def _described(self, batch: TensorDictBase) -> dict[str, Any]:
        real, last = batch[MASK], batch["next"][:, -1]  # padding repeats a conversation's end
        tokens = batch["action_length"][real].sum()
        out = {
            "return": batch["next", "reward"].sum() / len(batch),
            "length": real.sum() / len(batch),
            "episodes": self.frames,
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
        return out

    def evaluate(self, episodes: int | None = None) -> Evaluation:
        """Answer the held-out prompts, or the first `episodes` of them, with no sampling.

        If none are held out, the first training prompts stand in, as many as a batch has frames.
        """
        env: Any = self._eval_env
        count = (
            len(env._rows) if episodes is None else counted("episodes", episodes, len(env._rows))
        )
        returns: list[float] = []
        lengths: list[int] = []
        with (
            forked(evaluation_seed(self.config)),
            _threads(self.config),
            set_exploration_type(ExplorationType.DETERMINISTIC),
        ):
            env.set_seed(0)  # back to the first prompt
            while len(returns) < count:
                batch = env.rollout(env.max_turns, self.policy, break_when_all_done=True)
                returns += batch["next", "reward"].sum((1, 2)).tolist()
                lengths += batch[MASK].sum(1).tolist()
        return Evaluation(statistics.fmean(returns[:count]), returns[:count], lengths[:count])

    def _weights(self) -> dict[str, Any]:
        return self._trained.state_dict()["weights"]

    def _save_policy(self, weights: Any, name: str) -> None:
        assert self._folder is not None
        _pretrained.save(
            self.policy.model, self.policy.tokenizer, self._folder.path / name, weights
        )


class _Source:
    """Prompts, where other recipes have the source of their envs."""

    def __init__(self, prompts: Prompts) -> None:
        self.rows, self.statistics, self.name = read_rows(prompts), None, None
        if isinstance(prompts, str | os.PathLike):
            self.name = str(Path(prompts).expanduser().resolve())

    def sample(self) -> contextlib.AbstractContextManager[list[Row]]:
        return contextlib.nullcontext(self.rows)


class _Conversations(Collector):
    """A batch is one whole conversation from each env, padded to the longest."""

    def _batch(self) -> TensorDictBase:
        stream, env = self._stream, self.env
        assert isinstance(env, ChatEnv)
        with set_exploration_type(self.exploration_type):
            stream.restart()
            return stream.tensordict(stream.run(env.max_turns, self._acting, "all"))


class _Trained:
    """The weights that change. A checkpoint has only a fingerprint of those that the run loads."""

    def __init__(self, policy: ChatPolicy, reference: ChatPolicy | None) -> None:
        model = policy.model
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise UsageError("no weight of the model requires a gradient")
        # An adapter's start may be random, and is small. So it is stored, where the KL needs it.
        self.reference: dict[str, Tensor] = {}
        if reference is not None and _pretrained.has_adapter(model):
            self.reference = {name: reference.model.get_parameter(name) for name in self.parameters}
        needs_start = reference is not None and not self.reference
        digest = hashlib.sha256()
        for name, parameter in model.named_parameters():
            if needs_start or name not in self.parameters:
                sample = parameter.detach().flatten()[:: parameter.numel() // 251 + 1]
                digest.update(sample.float().cpu().numpy().tobytes())
        self.start = digest.hexdigest()

    def state_dict(self) -> dict[str, Any]:
        weights = {name: p.detach() for name, p in self.parameters.items()}
        return {"start": self.start, "weights": weights, "reference": dict(self.reference)}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights: dict[str, Tensor] = state["weights"]
        shapes = [{k: x.shape for k, x in own.items()} for own in (weights, self.parameters)]
        if state["start"] != self.start or shapes[0] != shapes[1]:
            raise UsageError("the model is not the one that this run started from")
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])
        for name in self.reference.keys() & state.get("reference", {}).keys():
            self.reference[name].copy_(state["reference"][name])
