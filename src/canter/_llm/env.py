"""Conversations as episodes."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from canter._errors import SpecError, UsageError
from canter._llm.chat import Parser, Template, Tools
from canter._llm.policy import ChatPolicy
from canter._llm.prompts import Message, Prompts, Row, checksum, read_rows
from canter._llm.rewards import Reward
from canter._llm.tokens import counted
from canter._trees import GivenOptions, Saved, State
from canter.data import Bounded, Categorical, Composite, Unbounded
from canter.data.specs.base import Device
from canter.envs import EnvBase
from canter.envs._layout import chosen

Function = Callable[..., Any]
_MAX_ENVS = 65_536


@dataclasses.dataclass
class _Conversation:
    number: int  # how many began before it
    row: int
    messages: list[Message]
    tokens: list[int]  # what the model reads before its next reply
    scores: list[float]
    turns: int = 0
    tool_errors: int = 0
    terminated: bool = False
    truncated: bool = False


class ChatEnv(EnvBase):
    """`num_prompts` x `group_size` conversations. A step is one reply in each.

    The conversations of a group start from the same prompt. One ends with a reply that calls no
    tool, and is then rewarded. It is truncated, and rewarded too, when it runs out of tokens or
    turns. `conversations` holds the messages of each.

    Args:
        prompts: a list, or the path of a JSON Lines file. A row is a prompt, or a dict with a
            `"prompt"`. A prompt is some text, or a list of messages. If the last is the
            assistant's, the model goes on with it.
        policy: gives the tokenizer and the limits. Any other policy may play too.
        reward: a function, or several to add up. Each takes the text of the last reply, and by
            name any fields of the row, and `messages`.
        tools: functions with type hints and docstrings, which the model may call.
        parse_tool_calls: finds `{"name": ..., "arguments": {...}}` dicts in a reply, or raises
            ValueError. By default they are JSON between `<tool_call>` tags.
        max_turns: the most replies in a conversation: by default 4 with tools, and else 1.
        max_prompt_tokens: the most that the model reads before a reply. By default 1,024, or
            what the model has room for.
        shuffle: go through the prompts in a new order each time, which `set_seed` decides.
        template_kwargs: passed to the chat template.

    >>> from canter.llm import ChatEnv, ChatPolicy
    >>> policy = ChatPolicy("HuggingFaceTB/SmolLM2-135M-Instruct", max_new_tokens=2)
    >>> rows = [{"prompt": "What is 2 + 2?", "answer": "4"}]
    >>> env = ChatEnv(rows, policy, lambda reply, answer: answer in reply, num_prompts=2)
    >>> env.reset()["group"]
    tensor([0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1])
    """

    def __init__(
        self,
        prompts: Prompts,
        policy: ChatPolicy,
        reward: Function | Sequence[Function],
        *,
        num_prompts: int = 8,
        group_size: int = 8,
        tools: Sequence[Function] = (),
        parse_tool_calls: Parser | None = None,
        max_turns: int | None = None,
        max_prompt_tokens: int | None = None,
        shuffle: bool = True,
        template_kwargs: GivenOptions | None = None,
        device: Device = None,
    ) -> None:
        if not isinstance(policy, ChatPolicy):
            raise TypeError(f"policy must be a ChatPolicy, not a {type(policy).__name__}")
        count = counted("num_prompts", num_prompts) * counted("group_size", group_size)
        size = (counted("num_prompts x group_size", count, _MAX_ENVS),)
        super().__init__(device=device, batch_size=size)
        self.group_size, self.shuffle = group_size, shuffle
        self.max_turns = (
            (4 if tools else 1) if max_turns is None else counted("max_turns", max_turns)
        )
        self.max_prompt_tokens = _room(policy, max_prompt_tokens)
        self._end_tokens = policy.end_tokens
        self._words: int = policy._decoder.input_vocabulary
        self._tools = Tools(tools, parse_tool_calls)
        self._template = Template(policy.tokenizer, self._tools.schemas, template_kwargs or {})
        self._rows = read_rows(prompts)
        functions: Any = reward if isinstance(reward, list | tuple) else [reward]
        if not functions:
            raise UsageError("give at least one reward function")
        self._rewards = [Reward(function, self._rows) for function in functions]
        for row in self._rows:  # now, and not hours into a run
            self._opening(row)
        self._checksum = checksum(self._rows)
        self._open: list[_Conversation] = []
        self._set_seed(0)

        words, longest = policy._decoder.vocabulary, policy.max_new_tokens
        self.observation_spec = Composite(
            prompt=Categorical(self._words, (*size, self.max_prompt_tokens)),
            prompt_length=Bounded(1, self.max_prompt_tokens, size, dtype=torch.int64),
            group=Unbounded(size, dtype=torch.int64),
            conversation=Unbounded(size, dtype=torch.int64),
            scores=Unbounded((*size, len(functions)), dtype=torch.float32),
            tool_errors=Unbounded(size, dtype=torch.int64),
            shape=size,
        )
        self.action_spec = Composite(
            action=Categorical(words, (*size, longest)),
            action_length=Bounded(1, longest, size, dtype=torch.int64),
            shape=size,
        )

    @property
    def conversations(self) -> list[list[Message]]:
        return [copy.deepcopy(conversation.messages) for conversation in self._open]

    def _opening(self, row: Row) -> list[int]:
        tokens = self._tokens(row.messages(), row)
        if not 1 <= len(tokens) <= self.max_prompt_tokens:
            raise UsageError(
                f"{row.name}: the prompt has {len(tokens):,} tokens, but may have from 1 to "
                f"max_prompt_tokens={self.max_prompt_tokens}"
            )
        if max(tokens) >= self._words:
            raise UsageError(
                f"{row.name}: the tokenizer is not the model's, which has no token {max(tokens)}"
            )
        return tokens

    def _tokens(self, messages: list[Message], row: Row) -> list[int]:
        try:
            return self._template(messages)
        except Exception as error:
            raise UsageError(
                f"{row.name}: cannot turn the messages into tokens: {error}"
            ) from error

    def _set_seed(self, seed: int) -> None:
        self._seed, self._begun = seed, 0
        self._order: tuple[int, Any] = (-1, None)  # an epoch, and its permutation

    def _row_of(self, group: int) -> int:
        epoch, place = divmod(group, len(self._rows))
        if not self.shuffle:
            return place
        if self._order[0] != epoch:
            generator = np.random.default_rng([self._seed, epoch])
            self._order = epoch, generator.permutation(len(self._rows))
        return int(self._order[1][place])

    def _picked(self, tensordict: TensorDictBase | None, name: str) -> list[int]:
        rows = chosen(tensordict, name)
        everyone = rows is None or not self._open
        return [index for index in range(self.batch_size[0]) if everyone or rows[index]]  # type: ignore[index]

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:  # type: ignore[override]
        picked, openings = self._picked(tensordict, "_reset"), {}
        if len(picked) == self.batch_size[0]:  # start with a whole group
            self._begun += -self._begun % self.group_size
        conversations = dict(enumerate(self._open))
        for index in picked:
            row = self._row_of(self._begun // self.group_size)
            if row not in openings:
                openings[row] = self._opening(self._rows[row])
            messages, scores = self._rows[row].messages(), [0.0] * len(self._rewards)
            conversations[index] = _Conversation(self._begun, row, messages, openings[row], scores)
            self._begun += 1
        self._open = list(conversations.values())
        return self._observed()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._open:
            raise UsageError("reset the env before its first step")
        replies, lengths = tensordict["action"].tolist(), tensordict["action_length"].tolist()
        reward = torch.zeros(*self.batch_size, 1, device=self.device)
        for index in self._picked(tensordict, "_step"):
            conversation, reply, length = self._open[index], replies[index], lengths[index]
            if conversation.terminated or conversation.truncated:
                continue
            if not 1 <= length <= len(reply):
                raise SpecError(f'"action_length" must be from 1 to {len(reply)}, not {length}')
            self._take_turn(conversation, reply[:length])
            reward[index] = sum(conversation.scores)
        return self._observed().set("reward", reward)

    def _take_turn(self, conversation: _Conversation, reply: list[int]) -> None:
        row, messages = self._rows[conversation.row], conversation.messages
        is_whole = reply[-1] in self._end_tokens
        self._template.add_reply(messages, conversation.tokens, reply[:-1] if is_whole else reply)
        conversation.turns += 1
        calls = self._tools.calls(messages[-1]["content"]) if is_whole else []
        if calls and conversation.turns < self.max_turns:
            answers, failed = zip(*map(self._tools.answer, calls), strict=True)
            conversation.tool_errors += sum(failed)
            tokens = self._tokens([*messages, *answers], row)
            if len(tokens) <= self.max_prompt_tokens:
                messages += answers
                conversation.tokens = tokens
                return
        conversation.scores = [reward(messages, row) for reward in self._rewards]
        conversation.terminated = is_whole and not calls
        conversation.truncated = not conversation.terminated

    def _observed(self) -> TensorDict:
        def column(name: str) -> torch.Tensor:
            return torch.tensor([getattr(conversation, name) for conversation in self._open])

        prompt = np.zeros((len(self._open), self.max_prompt_tokens), np.int64)
        for row, conversation in zip(prompt, self._open, strict=True):
            row[: len(conversation.tokens)] = conversation.tokens
        terminated, truncated = column("terminated")[:, None], column("truncated")[:, None]
        entries = {
            "prompt": torch.from_numpy(prompt),
            "prompt_length": torch.tensor([len(x.tokens) for x in self._open]),
            "group": column("number") // self.group_size,
            "conversation": column("number"),
            "scores": column("scores").float(),
            "tool_errors": column("tool_errors"),
            "done": terminated | truncated,
            "terminated": terminated,
            "truncated": truncated,
        }
        return TensorDict(entries, self.batch_size, device=self.device)

    def state_dict(self) -> State:  # type: ignore[override]
        """The place in the prompts, and the open conversations."""
        conversations = [dataclasses.asdict(conversation) for conversation in self._open]
        return {
            "prompts": self._checksum,
            "seed": self._seed,
            "begun": self._begun,
            "open": conversations,
        }

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        if state["prompts"] != self._checksum:
            raise UsageError("the prompts are not the ones that this state was saved with")
        self._set_seed(state["seed"])
        self._begun = state["begun"]
        self._open = [_Conversation(**copy.deepcopy(fields)) for fields in state["open"]]


def _room(policy: ChatPolicy, wanted: int | None) -> int:
    """The most tokens of a prompt."""
    places = getattr(policy.model.config.get_text_config(), "max_position_embeddings", None)
    if wanted is not None:
        counted("max_prompt_tokens", wanted)
    if not places or places < 0:
        return wanted or 1024
    places -= policy._decoder.known.virtual_tokens
    if (wanted or 1) + policy.max_new_tokens > places:
        raise UsageError(
            f"the model has room for {places:,} tokens: lower max_new_tokens or max_prompt_tokens"
        )
    return wanted or min(1024, places - policy.max_new_tokens)
