import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import TRAINERS

from canter._config.base import plain
from canter._config.text import parse_settings, settings_in
from canter._config.writing import as_yaml, commented
from canter._errors import UsageError
from canter.trainers import PPOConfig, PPOTrainer

TEXT = """\
# naïve settings
total_frames: 1e6
lr: 3e-4  # the usual
hidden: 32,16
env_kwargs:
  g: 9.81
  windy: no
"""
VALUES = {
    "total_frames": 10**6,
    "lr": 3e-4,
    "hidden": [32, 16],
    "env_kwargs": {"g": 9.81, "windy": False},
}


def read(text, kind=PPOConfig, **over):
    data = text.encode() if isinstance(text, str) else text
    return settings_in(data, "f").config(kind, over)


FORMS = {
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "tabs and hard spaces": TEXT.replace(": 1e6", ":\t1_000_000\t").replace("  g", "\xa0\xa0g"),
    "fenced": f"```yaml\n---\n{TEXT}```\n",
    "dotted": TEXT.replace("env_kwargs:\n", "").replace("\n  ", "\nenv_kwargs."),
    "merged": TEXT.replace("  g: 9.81", "  <<: {g: 9.81, windy: yes}"),
    "yaml.dump": yaml.dump(VALUES | {"hidden": (32, 16)}),
    "json": json.dumps(VALUES, separators=(",", ":")),
    "json with comments": "// mine\n" + json.dumps(VALUES, indent="\t").replace("]", ",] /* , */"),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form):
    assert read(FORMS[form]) == PPOConfig(**VALUES)


BOMB = "env_kwargs:\n a0: &a0 [0]\n" + "".join(
    f" a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 10)
)
MISTAKES = [
    ("seed: 1\nlr: 1\nseed: 2", 'line 3: "seed" is given twice, first on line 1'),
    ('{"seed": 1,\n"seed": 2}', 'line 2: "seed" is given twice'),
    ("env_kwargs: {g: 1}\nenv_kwargs.g: 2", 'line 2: "env_kwargs.g" is given twice'),
    ("\r\n\r\ngama: 1", 'line 3: unknown key "gama"; the nearest is "gamma"'),
    ("seed: 1\nlr: 0,001", "line 2: lr cannot be '0,001': write a number with a point"),
    ("{seed: 1,\n lr: 0,001}", "line 2: a number is cut at the comma"),
    ("env_kwargs:\n  g: 9,81", "line 2: env_kwargs.g cannot be 9,81"),
    ("total_frames: 100,000", "line 1: total_frames cannot be '100,000'"),
    ("total_frames: 100.000", "write 100 or 100_000"),
    ("hidden: 1,024", "write 1024"),
    ("seed: 1\nhidden: [256, 1,024]", "line 2: a number is cut at the comma before 024"),
    ('total_frames: "250.000"', "write 250 or 250_000"),
    ("env_kwargs:\n  shape: (3, 4)", "line 2: env_kwargs.shape cannot be (3, 4): write a list"),
    ("env_kwargs: {shape: (3, 4)}", "square brackets"),
    ("seed: yes", "seed cannot be True"),
    ("lr:", "line 1: lr cannot be empty"),
    ("checkpoint_every: often", "line 1: checkpoint_every cannot be 'often': it must be"),
    ("loggers: [tensorbord]", "it must be 'csv', 'tensorboard' or 'wandb'"),
    ("device: \u201ccpu\u201d", "curly quotes"),
    ("env_kwargs:\n\tg: 1", "line 2: indent with spaces"),
    ("seed: 1\nhidden: [1, 2", "line 2: expected ',' or ']'"),
    ("seed=1", "made of lines such as"),
    ("", "f is empty"),
    ("seed: 1\n\0", "line 2: there is a control character"),
    ("seed: 1\ndevice: é".encode("cp1252"), "line 2: a character cannot be read"),
    ("seed: !!python/object/apply:os.getpid []", "line 1: the tag"),
    ("#" * 2**18 + "\n", "larger than 256 KiB"),
    ("env_kwargs: " + "[" * 100_000, "nested more than 20 deep"),
    ("env_kwargs: &a {b: *a}", "nested more than 20 deep"),
    ("a: &a 1\nb: [" + "*a," * 101 + "]", "line 2: there are more than 100 aliases"),
    (BOMB, "more than 100,000 values"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_names_its_line_and_its_cause(text, message):
    with pytest.raises(UsageError) as caught:
        read(text)
    assert message in str(caught.value)


def test_defaults_then_the_file_then_keys(tmp_path):
    config = read(TEXT, **parse_settings(["lr=0.5", "env_kwargs.steps=1e3", "env_kwargs.at=1:30"]))
    assert (config.gamma, config.total_frames, config.lr) == (PPOConfig().gamma, 10**6, 0.5)
    assert repr(config.env_kwargs) == "{'g': 9.81, 'windy': False, 'steps': 1000, 'at': '1:30'}"
    with pytest.raises(UsageError, match=r"^lr cannot be"):  # it is not the file's fault
        read(TEXT, lr=-1)
    (tmp_path / "f.yaml").write_text("epochs: 3\nlr: 0.1\nenv_kwargs:\n")
    with PPOTrainer("CartPole-v1", tmp_path / "f.yaml", lr=0.2) as trainer:
        assert (trainer.config.epochs, trainer.config.lr) == (3, 0.2)


def test_infinity_is_a_number_among_an_envs_arguments_unless_it_is_quoted():
    arguments = read("env_kwargs: {a: inf, b: -Inf, c: 'inf', d: '(3, 4)', e: [1,0,10]}").env_kwargs
    assert repr(arguments) == "{'a': inf, 'b': -inf, 'c': 'inf', 'd': '(3, 4)', 'e': [1, 0, 10]}"
    assert read(as_yaml({"env_kwargs": arguments})).env_kwargs == arguments


TRICKY = st.sampled_from(["1e5", "no", "None", "1,5", "010", "1:30", "<<", "2020-01-01", "a.b", ""])
WORDS = TRICKY | st.text(max_size=8)
LEAVES = WORDS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(WORDS, LEAVES | st.lists(LEAVES, max_size=3), max_size=3))
def test_what_is_written_is_read_back(arguments):
    text = as_yaml(values := {"env_kwargs": arguments})
    assert (
        repr(settings_in(text.encode(), "f").values) == repr(yaml.safe_load(text)) == repr(values)
    )


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"{}[],:-?&*!|>'\"\\#\n\t .a1%", "lr", "<<", "\\U9"]), max_size=12)
)
def test_any_text_is_read_or_refused_clearly(pieces):
    try:
        assert isinstance(read("".join(pieces)), PPOConfig)
    except UsageError as error:
        assert str(error).startswith(("f, line", "f is empty"))  # noqa: PT017


@pytest.mark.parametrize("algorithm", TRAINERS)
def test_the_printed_defaults_are_documented_and_read_back(algorithm):
    kind = TRAINERS[algorithm]._kind.Config
    text = commented(kind())
    assert plain(read(text, kind)) == plain(kind())
    assert [key for key, field in kind.model_fields.items() if not field.description] == []
