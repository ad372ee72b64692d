import json
import math

import pytest
import torch
from llm import tiny

from canter._errors import NonFiniteError, UsageError
from canter.collectors import Collector
from canter.envs import check_env_specs
from canter.llm import ChatEnv, ChatPolicy

pytestmark = pytest.mark.llm

ADD = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call><end>'
WITH_TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + tiny.TEMPLATE


def add(a: int, b: int):
    """Adds.

    Args:
        a: one
        b: another
    """
    return a + b


def correct(reply, answer):
    return reply == answer


@pytest.fixture(scope="module")
def policy():
    return tiny.policy(max_new_tokens=120)


def one(policy, prompts=("Hi",), reward=len, **options):
    return ChatEnv(prompts, policy, reward, **{"num_prompts": 1, "group_size": 1} | options)


def read(policy, step):
    return policy.tokenizer.decode(step["prompt"][: step["prompt_length"]])


def test_prompts_go_through_the_template_and_replies_to_the_rewards(policy, tmp_path):
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "2"}]
    lines = [
        json.dumps({"prompt": "1", "answer": "x"}),
        "",
        json.dumps({"prompt": chat, "answer": "y"}),
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(lines), "utf-8-sig")
    rewards = [correct, lambda reply, messages, **row: len(messages) + torch.tensor(len(row) / 4)]
    env = ChatEnv(file, policy, rewards, num_prompts=2, group_size=2, shuffle=False)
    steps = env.rollout(1, tiny.scripted(policy, ["x<end>", "y<end>", "y<end>", "y"]))[:, 0]
    assert [read(policy, step) for step in steps[1:3]] == ["u:1<end>a:", "s:S<end>u:2<end>a:"]
    assert steps["group"].tolist() == [0, 0, 1, 1]
    assert steps["next", "scores"].tolist() == [[1, 2.5], [0, 2.5], [1, 3.5], [1, 3.5]]
    assert steps["next", "reward"].flatten().tolist() == [3.5, 2.5, 4.5, 4.5]
    assert steps["next", "truncated"].flatten().tolist() == [False, False, False, True]
    assert steps["next", "done"].all()
    assert env.conversations[2] == [*chat, {"role": "assistant", "content": "y"}]
    check_env_specs(env)


def test_a_model_without_a_template_reads_the_bare_text():
    policy = tiny.policy(template=None)
    assert read(policy, one(policy).reset()[0]) == "Hi"


def test_a_collector_meets_each_prompt_once_an_epoch_and_can_go_on():
    policy = tiny.talker(max_new_tokens=2)

    def collector(prompts=("0", "1", "00", "01", "10", "11"), seed=0):
        made = Collector(
            one(policy, prompts, num_prompts=2, group_size=2), policy, frames_per_batch=12
        )
        made.set_seed(seed)
        return made

    def order(batch):
        return [read(policy, step) for step in batch[::2].reshape(-1)]

    first, second = collector(), collector()
    epoch, state = order(first.next()), first.state_dict()
    assert len(set(epoch)) == 6
    assert epoch != order(collector(seed=1).next())
    second.load_state_dict(state)
    following = order(first.next())
    assert following == order(second.next()) != epoch
    assert set(following) == set(epoch)
    with pytest.raises(UsageError, match="prompts are not the ones"):
        collector(["0"]).load_state_dict(state)


@pytest.mark.parametrize("template", [WITH_TOOLS, tiny.TEMPLATE], ids=["knows", "ignores"])
def test_a_tools_result_comes_back_in_the_next_prompt(template):
    policy = tiny.policy(template, max_new_tokens=120)
    env = one(
        policy, [{"prompt": "Q", "answer": "5"}], correct, tools=[add], group_size=3, max_turns=2
    )
    say = tiny.scripted(policy, [ADD, "5<end>", ADD], ["5<end>", "unheard", ADD])
    steps = env.rollout(9, say, break_when_all_done=True)
    assert steps["collector", "mask"].tolist() == [[True, True], [True, False], [True, True]]
    assert steps["next", "reward"].squeeze(-1).tolist() == [[0, 1], [1, 0], [0, 0]]
    assert steps["next", "truncated"][:, -1, 0].tolist() == [False, False, True]
    assert [m["role"] for m in env.conversations[0]] == ["user", "assistant", "tool", "assistant"]
    second = read(policy, steps[0, 1])
    if template == WITH_TOOLS:
        assert second == f"[add]u:Q<end>a:{ADD}t:5<end>a:"
    else:
        assert '"name": "add", "description": "Adds."' in second
        assert second.endswith(f"Q<end>a:{ADD}u:<tool_response>5</tool_response><end>a:")


def test_a_bad_call_is_answered_and_nothing_else_is_run(policy):
    calls = {
        '{"name": "print", "arguments": {}}': '"name" must be one of add',
        "add(2, 3)": "cannot read the calls",
        "[1]": '"name" must be one of add',
        '{"name": "add", "arguments": {"a": 1}}': "missing a required argument",
        '{"name": "add", "arguments": 7}': "bad arguments",
        '{"name": "add", "arguments": {"a": 1, "b": "x"}}': "TypeError: unsupported operand",
    }
    env = one(policy, tools=[add], group_size=len(calls))
    say = tiny.scripted(policy, [f"<tool_call>{call}</tool_call><end>" for call in calls])
    with pytest.warns(UserWarning, match="the tool add raised TypeError"):
        steps = env.rollout(1, say)
    assert (steps["next", "tool_errors"] == 1).all()
    assert not steps["next", "done"].any()
    for messages, told in zip(env.conversations, calls.values(), strict=True):
        assert told in messages[-1]["content"]


def test_a_result_that_cannot_be_written_is_the_tools_error(policy):
    def power(n: int):
        """Gives ten to a power.

        Args:
            n: the power
        """
        return 10**n

    env = one(policy, tools=[power])
    call = '<tool_call>{"name": "power", "arguments": {"n": 5000}}</tool_call><end>'
    with pytest.warns(UserWarning, match="the tool power raised ValueError"):
        steps = env.rollout(1, tiny.scripted(policy, [call]))
    assert steps["next", "tool_errors"].item() == 1


def test_a_parser_of_ones_own_and_a_conversation_that_outgrows_its_room():
    policy = tiny.policy(WITH_TOOLS, max_new_tokens=20)
    parse = lambda reply: [{"name": "add", "arguments": {"a": int(reply), "b": 1}}]  # noqa: E731
    env = one(policy, tools=[add], parse_tool_calls=parse, group_size=2, max_prompt_tokens=25)
    steps = env.rollout(1, tiny.scripted(policy, ["7<end>", "123456789<end>"]))
    assert [messages[-1]["content"] for messages in env.conversations] == ["8", "123456789"]
    assert steps["next", "truncated"].flatten().tolist() == [False, True]
    assert steps["next", "reward"].flatten().tolist() == [0, 9]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": ', "no JSON"),
        (b'"\xff"', "no JSON"),
        (b"[" * 100_000, "no JSON"),
        (b"7", 'needs a "prompt"'),
        (b'{"prompt": [{"role": "user"}]}', "list of messages"),
        (b'{"prompt": ""}', "some text"),
        (b'{"prompt": "Q", "anser": 1}', 'takes "answer".*nearest is "anser"'),
        (b'{"prompt": "\\ud800", "answer": 1}', "into tokens"),
        (b'{"prompt": "%s", "answer": 1}' % (b"Q" * 16), "has 21 tokens.*max_prompt_tokens=20"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_before_anything_runs(policy, tmp_path, line, message):
    (file := tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "Q", "answer": 1}\n\n' + line)
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line 3: .*{message}"):
        one(policy, file, correct, max_prompt_tokens=20)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (math.nan, NonFiniteError, "returned nan"),
        (-math.inf, NonFiniteError, "returned -inf"),
        pytest.param(10**400, NonFiniteError, "returned 10+", id="beyond a float"),
        (None, UsageError, "must return a number, but returned None"),
        (0, RuntimeError, "raised ZeroDivisionError.*"),
    ],
)
def test_a_failing_reward_names_its_row_and_the_reply(policy, value, error, message):
    def judge(reply, value):
        return 1 / value if value == 0 else value

    rows = [{"prompt": "Q", "value": 1}, {"prompt": "Q", "value": value}]
    env = one(policy, rows, judge, num_prompts=2)
    with pytest.raises(error, match=rf"prompts\[1\]: the reward judge {message} for the reply 'A'"):
        env.rollout(1, tiny.scripted(policy, ["A<end>"] * 2))


def test_other_mistakes(policy, tmp_path):
    async def later():
        """Would be answered with the name of a coroutine."""

    class Frame(list):
        columns = ("prompt",)

    with pytest.raises(TypeError, match="a list of rows"):
        one(policy, Frame(Frame.columns))
    for options, message in [
        ({"prompts": []}, "no prompts"),
        ({"prompts": tmp_path / "none.jsonl"}, "no file"),
        ({"reward": []}, "at least one reward"),
        ({"reward": lambda **_: 1}, "reply as its first argument"),
        ({"tools": [lambda x: x]}, "needs type hints"),
        ({"tools": [later]}, "is async"),
        ({"tools": [add, add]}, "same name"),
        ({"max_prompt_tokens": 2000}, "room for 2,048 tokens"),
        ({"num_prompts": 10**5}, "num_prompts x group_size"),
    ]:
        with pytest.raises(UsageError, match=message):
            one(policy, **options)
    with pytest.raises(UsageError, match="not the model's"):
        one(ChatPolicy(tiny.model(vocabulary=8), tiny.tokenizer()))
