"""Between messages and tokens: the chat template, and calls of the user's tools.

A reply is only ever parsed as JSON. It can choose among the registered functions, and no more.
"""

import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from canter._errors import UsageError
from canter._llm.prompts import Message
from canter._trees import GivenOptions

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_MAX_CALLS = 32  # in one reply
_INSTRUCTIONS = (
    "You can use these tools:\n{tools}\nTo use one, write "
    '<tool_call>{{"name": "its name", "arguments": {{"an argument": "its value"}}}}</tool_call>'
)

Parser = Callable[[str], Iterable[Mapping[str, Any]]]


def tagged_calls(reply: str) -> list[object]:
    return [json.loads(text) for text in _CALL.findall(reply)]


class Tools:
    def __init__(self, functions: Sequence[Callable[..., object]], parse: Parser | None) -> None:
        from transformers.utils import get_json_schema

        self.parse, self.schemas = parse or tagged_calls, []
        for function in functions:
            name = getattr(function, "__name__", function)
            if inspect.iscoroutinefunction(function):
                raise UsageError(f"the tool {name} is async: make it a plain function")
            try:
                self.schemas.append(get_json_schema(function))
            except Exception as error:
                raise UsageError(
                    f"the tool {name} needs type hints, and a docstring with each argument "
                    f'under "Args:" ({error})'
                ) from error
        self.functions = {
            x["function"]["name"]: f for x, f in zip(self.schemas, functions, strict=True)
        }
        if len(self.functions) < len(functions):
            raise UsageError("two tools have the same name")
        self.warned: set[str] = set()

    def calls(self, reply: str) -> list[Any]:
        """The calls in a reply. If they cannot be read, the error stands for them."""
        try:
            calls = list(self.parse(reply)) if self.functions else []
        except (ValueError, RecursionError) as error:
            return [error]
        return calls if len(calls) <= _MAX_CALLS else [ValueError("there are too many")]

    def answer(self, call: Any) -> tuple[Message, bool]:
        """The message that answers a call, and whether the call failed."""
        if isinstance(call, Exception):
            return _failure("", f"cannot read the calls: {call}")
        name = call.get("name") if isinstance(call, Mapping) else None
        if not isinstance(name, str) or name not in self.functions:
            return _failure("", f'"name" must be one of {", ".join(self.functions)}')
        function, arguments = self.functions[name], call.get("arguments", {})
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            return _failure(name, str(error) if isinstance(arguments, Mapping) else "bad arguments")
        try:
            result = function(**arguments)
            if not isinstance(result, str):  # this can fail too, as for a number of 5,000 digits
                result = json.dumps(result, default=str, ensure_ascii=False)
        except Exception as error:  # the model chose the arguments, so this is part of the task
            if name not in self.warned:
                self.warned.add(name)
                warnings.warn(
                    f"the tool {name} raised {error!r:.200}; the model is told of such errors, "
                    'and "tool_errors" counts them',
                    stacklevel=2,
                )
            return _failure(name, f"{type(error).__name__}: {error}")
        return _message(name, result), False


def _message(name: str, text: str) -> Message:
    # JSON from a model can hold half of a surrogate pair, which no tokenizer takes.
    return {"role": "tool", "name": name, "content": text.encode(errors="replace").decode()}


def _failure(name: str, text: str) -> tuple[Message, bool]:
    return _message(name, f"error: {text:.500}"), True


class Template:
    """Turns a conversation into the tokens that the model's next reply follows."""

    def __init__(self, tokenizer: Any, schemas: list[Any], options: GivenOptions) -> None:
        self.tokenizer, self.schemas, self.options = tokenizer, schemas, dict(options)
        if schemas and not tokenizer.chat_template:
            raise UsageError("tools need a chat template: set tokenizer.chat_template")
        hello = [{"role": "user", "content": "Hello"}]
        # Many templates pass over tools in silence.
        self.ignores_tools = bool(schemas) and self._text(hello, schemas) == self._text(hello, [])

    def __call__(self, messages: list[Message]) -> list[int]:
        if not self.tokenizer.chat_template:
            if len(messages) > 1:
                raise UsageError("several messages need a chat template, and the model has none")
            return self._bare(messages[0]["content"])
        if self.ignores_tools:
            text = self._text(self._spelled_out(messages), [])
        else:
            text = self._text(messages, self.schemas)
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens[1:] if tokens[:2] == [self.tokenizer.bos_token_id] * 2 else tokens

    def _bare(self, text: str) -> list[int]:
        """With the tokenizer's start tokens unless the text has them, and with no end token."""
        found = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        tokens, is_added = found["input_ids"], found["special_tokens_mask"]
        start = tokens[: [*is_added, 0].index(0)]
        own = [token for token, added in zip(tokens, is_added, strict=True) if not added]
        return own if own[: len(start)] == start else start + own

    def continues(self, messages: list[Message]) -> bool:
        """Whether the last message is the opening of the model's reply."""
        last = messages[-1]
        is_open = last["role"] == "assistant" and not last.get("tool_calls")
        return is_open and bool(self.options.get("continue_final_message", True))

    def add_reply(self, messages: list[Message], prompt: list[int], reply: list[int]) -> None:
        """`prompt` is the tokens of `messages`, and `reply` those that followed."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        if not self.continues(messages):
            messages.append({"role": "assistant", "content": self.tokenizer.decode(reply)})
            return
        # Decoded alone, a reply may lose the space that it starts with.
        read, opening = decode(prompt), messages[-1]["content"]
        if not read[-1:].isspace():  # the template has trimmed it
            opening = opening.rstrip()
        messages[-1] = messages[-1] | {"content": opening + decode(prompt + reply)[len(read) :]}

    def _text(self, messages: list[Message], tools: list[Any]) -> str:
        continues = self.continues(messages)
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=not continues,
            tokenize=False,
            **self.options | {"continue_final_message": continues},
        )

    def _spelled_out(self, messages: list[Message]) -> list[Message]:
        """The tools before the first message, and their results as the user's words."""
        tools = "\n".join(json.dumps(schema["function"]) for schema in self.schemas)
        first, *rest = messages
        out = [first | {"content": f"{_INSTRUCTIONS.format(tools=tools)}\n\n{first['content']}"}]
        for message in rest:
            if message["role"] != "tool":
                out.append(message)
                continue
            text = f"<tool_response>{message['content']}</tool_response>"
            before = f"{out.pop()['content']}\n" if out[-1]["role"] == "user" else ""
            out.append({"role": "user", "content": before + text})
        return out
