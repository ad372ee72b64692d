import pytest
import yaml
from pydantic import Field
from torch import nn

from canter._config import user_code
from canter._config.base import Code, Count, Group, plain
from canter._errors import UsageError
from canter._runs.opening import open_config
from canter.algorithms import PPO
from canter.algorithms._registry import ALGORITHMS
from canter.trainers import PPOConfig


class Store(Group):
    capacity: Count = Field(100, ge=1)
    """Rows to keep."""
    ranked: bool = False
    """Whether to rank them."""
    judge: Code = None
    """Who ranks them."""


class Nested(PPOConfig):
    store: Store = Store(capacity=7)
    """A group."""
    part: Code = None
    """Some code."""


@pytest.fixture
def nested(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "nested", type("Nested", (PPO,), {"Config": Nested}))


def test_settings_reach_into_groups_and_leave_the_rest():
    config = Nested(store={"ranked": True}, env_kwargs={"a": 1})
    assert (config.store.capacity, config.store.model_fields_set) == (7, {"ranked"})
    config = config._with_defaults({"store": {"ranked": False, "capacity": 9}, "lr": 0.5})
    assert (config.store.capacity, config.store.ranked, config.lr) == (9, True, 0.5)
    config = config._updated({"store": Store(capacity="1e3"), "env_kwargs": {"b": 2}})
    assert (config.store.capacity, config.store.ranked) == (1000, True)
    assert config.env_kwargs == {"a": 1, "b": 2}
    assert Nested().store.model_fields_set == {"capacity"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": {"capacity": 0}}, "store.capacity cannot be 0: it must be greater"),
        ({"store": {"capasity": 1}}, 'unknown key "store.capasity"; the nearest is "capacity"'),
        ({"capacity": 1}, 'the nearest is "store.capacity"'),
        ({"store": 5}, "store is a group: set its keys, such as store.capacity"),
        ({"part": "net"}, "part cannot be 'net': name the code as file.py:Name"),
        ({"part": 5}, "a class or a function"),
    ],
)
def test_a_mistake_names_the_whole_key(settings, message):
    with pytest.raises(UsageError, match=message):
        Nested(**settings)


def test_code_is_stored_as_a_reference_that_leads_back_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text("class Net: pass")
    own = user_code.load("nets.py:Net")
    saved = plain(Nested(part=own, store={"judge": nn.Linear}))
    assert saved["part"] == plain(Nested(part="nets.py:Net"))["part"] == f"{tmp_path}/nets.py:Net"
    assert (user_code.load(saved["part"]), user_code.load(saved["store"]["judge"])) == (
        own,
        nn.Linear,
    )
    assert plain(Nested(env_kwargs={"name": own}))["env_kwargs"] == {"name": user_code.UNNAMED}
    assert plain(Nested(part=lambda: 0))["part"] == user_code.UNNAMED
    assert yaml.safe_load(yaml.safe_dump(plain(Nested(part="a.b:C"))))["part"] == "a.b:C"


def write(folder, **settings):
    head = {"version": 1, "algorithm": "nested", "env": "CartPole-v1"}
    (folder / "config.yaml").write_text(yaml.safe_dump(head | settings))


def test_a_refusal_names_all_that_would_be_imported(tmp_path, nested):
    write(tmp_path, env="sim:Sim-v0", part="/a.py:Net", store={"judge": "b.c:D"})
    with pytest.raises(UsageError, match=r"import sim, and import b\.c, and import /a\.py;"):
        open_config(tmp_path, trust_code=False)
    with pytest.raises(UsageError, match=r"would import b\.c;"):
        open_config(tmp_path, trust_code=False, env="CartPole-v1", part=nn.Linear)
    _, env, config = open_config(tmp_path, trust_code=True)
    assert (env, config.part) == ("sim:Sim-v0", "/a.py:Net")


@pytest.mark.parametrize(
    "arguments", [{"env_id": "sim:Sim-v0"}, {"vzd_path": "run"}, {"deep": [{"x": "/bin/tool"}]}]
)
def test_env_arguments_that_may_name_code_need_trust(tmp_path, nested, arguments):
    write(tmp_path, env_kwargs=arguments)
    with pytest.raises(UsageError, match="may import or run it"):
        open_config(tmp_path, trust_code=False)
    write(tmp_path, env_kwargs={"map_name": "4x4", "device": "cuda:0", "g": 9.8})
    assert open_config(tmp_path, trust_code=False)[2].env_kwargs["g"] == 9.8


def test_an_object_without_a_name_is_asked_for_again(tmp_path, nested):
    write(tmp_path, part=user_code.UNNAMED)
    with pytest.raises(UsageError, match="pass it again, as part="):
        open_config(tmp_path, trust_code=True)
    assert open_config(tmp_path, trust_code=False, part=nn.Linear)[2].part is nn.Linear
    assert open_config(tmp_path, trust_code=False, unused=["part"])[2].part is None
    with pytest.raises(TypeError, match='unknown keyword "prat"'):
        open_config(tmp_path, trust_code=False, prat=nn.Linear)
