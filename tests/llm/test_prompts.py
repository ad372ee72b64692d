import pytest
import tokenizers
from llm import tiny

from canter.llm import ChatEnv, ChatPolicy

pytestmark = pytest.mark.llm

ASKED = {"role": "user", "content": "Sky?"}


def opened(text):
    return [[ASKED, {"role": "assistant", "content": text}]]


def one_env(prompts, policy, reward=len, **options):
    return ChatEnv(prompts, policy, reward, num_prompts=1, group_size=1, **options)


def read(policy, step):
    return policy.tokenizer.decode(step["prompt"][: step["prompt_length"]])


@pytest.mark.parametrize(
    ("content", "opening"), [("m.content", "It is"), ("m.content | trim", "It is ")]
)
@pytest.mark.parametrize("strips", [False, True])
def test_an_assistants_opening_is_continued(content, opening, strips):
    policy = tiny.policy(tiny.TEMPLATE.replace("m.content", content))
    if strips:  # as SentencePiece does with a text's first space
        steps = [tokenizers.decoders.Fuse(), tokenizers.decoders.Strip(" ", 1, 0)]
        policy.tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Sequence(steps)
    env = one_env(opened(opening), policy, lambda reply: reply == "It is blue")
    step = env.rollout(1, tiny.scripted(policy, [" blue<end>"]))[0, 0]
    assert read(policy, step) == "u:Sky?<end>a:It is"
    assert step["next", "reward"] == 1
    assert env.conversations == opened("It is blue")
    assert read(policy, env.reset()[0]) == "u:Sky?<end>a:It is"


def test_an_opening_can_begin_a_call():
    def colour():
        """Look up."""
        return "blue"

    policy = tiny.policy(max_new_tokens=40)
    env = one_env(opened('<tool_call>{"name": '), policy, tools=[colour])
    steps = env.rollout(2, tiny.scripted(policy, ['"colour"}<end>'], ["Blue<end>"]))[0]
    said = 'a:<tool_call>{"name": "colour"}<end>u:<tool_response>blue</tool_response><end>a:'
    assert read(policy, steps[1]).endswith(said)
    assert env.conversations[0][-1] == {"role": "assistant", "content": "Blue"}


def test_the_template_can_be_told_to_close_the_message():
    policy = tiny.policy()
    env = one_env(opened("It is"), policy, template_kwargs={"continue_final_message": False})
    assert read(policy, env.reset()[0]) == "u:Sky?<end>a:It is<end>a:"


@pytest.mark.parametrize("text", ["ab", "<start>ab"])
@pytest.mark.parametrize("added", ["<start> $A", "<start> $A <end>"])
@pytest.mark.parametrize("template", [None, "{{ bos_token }}{{ messages[0].content }}"])
def test_a_prompt_has_one_start_token_and_no_end(text, added, template):
    tokenizer = tiny.tokenizer(template=template)
    tokenizer.add_special_tokens({"bos_token": "<start>"})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        added, special_tokens=[("<start>", 1), ("<end>", 2)]
    )
    policy = ChatPolicy(tiny.model(), tokenizer)
    assert read(policy, one_env([text], policy).reset()[0]) == "<start>ab"
