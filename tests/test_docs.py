import os
import re
import runpy
import subprocess
import sys
import tomllib

import markdown
import pages
import pytest
import typer
from toys import ROOT, TRAINERS

from canter.cli import app
from canter.trainers import PPOConfig

# Those on clusters and language models are run by the tests that have a cluster or a model.
WITH_CODE = [
    page
    for page in pages.PAGES
    if pages.runnable(page.read_text()) and page.stem not in ("cluster", "llm")
]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page.read_text())


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("1. Indented:\n\n    ```py\n    pass\n    ```", AssertionError),
        ("```sh\ncanter train ppo CartPole-v1 sead=1\n```", AssertionError),
        ("```sh\ntorchrun -m canter train ppo CartPole-v1\n```", AssertionError),
        ("```yaml\nlr: 1\n```", AssertionError),
    ],
)
def test_a_block_that_fails_or_cannot_run_is_noticed(block, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error):
        pages.run(block)


def test_what_the_pages_tell_the_reader_to_make_or_install_exists():
    text = "\n".join(page.read_text() for page in pages.PAGES)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:`|^)make ([\w-]+)(?=`| +#| [A-Z]|$)", text, re.MULTILINE)
    assert "demo" in named
    assert {*named} <= {*targets}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert {*",".join(re.findall(r'"\.\[(.*?)\]"', text)).split(",")} <= extras.keys()
    assert all(f"`{extra}`" in (ROOT / "docs/first-steps.md").read_text() for extra in extras)


def test_the_page_of_commands_has_every_option():
    text = (ROOT / "docs/commands.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        synopsis = re.search(rf"^canter {name} .*", text, re.MULTILINE)[0]
        options = {x for parameter in command.params for x in parameter.opts if x.startswith("--")}
        assert {*re.findall(r"--[\w-]+", synopsis)} == options


def test_the_reference_describes_every_public_name():
    reference = runpy.run_path(ROOT / "docs/hooks/reference.py")
    written, modules = reference["pages"](), list(reference["public_modules"]())
    files = [path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*.py")]
    paths = {x: ".".join(x.with_suffix("").parts).removesuffix(".__init__") for x in files}
    assert {module.__name__ for module in modules} == {
        path
        for file, path in paths.items()
        if "._" not in path and "\n__all__" in (ROOT / "src" / file).read_text()
    }
    for module in modules:
        for name in module.__all__:
            assert f"`{name}`" in written[module.__name__.split(".")[1]]
            assert getattr(module, name).__doc__, f"{name} has no docstring"
    assert f"| `gamma` | `{PPOConfig().gamma}` |" in written["trainers"]  # not the inherited one
    assert "- <strong>" not in markdown.markdown(written["trainers"])  # a method outside its list
    assert "\n- `node_id`: " in written["data"]


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [x for x in (ROOT / "examples").glob("*.py") if f"examples/{x.name}" not in tests] == []


@pytest.mark.parametrize("recipe", TRAINERS.values())
def test_every_key_says_what_it_means(recipe):
    assert all(field.description for field in recipe._kind.Config.model_fields.values())


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ppo.py", "--frames", "30000"])
    runpy.run_path(ROOT / "examples/ppo.py")
    assert float(capsys.readouterr().out.split()[-1]) > 100  # random actions get about 22


def test_the_wheel_is_pure_and_trains_outside_the_checkout(tmp_path):
    def run(*words, **env):
        options = {"cwd": tmp_path, "env": os.environ | env, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *words], **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
    (wheel,) = tmp_path.glob("canter-*-py3-none-any.whl")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    site = {"PYTHONPATH": str(tmp_path / "site")}
    assert (tmp_path / "site/canter/py.typed").exists()
    assert run("-c", "import canter; print(canter.__file__)", **site).startswith(str(tmp_path))
    assert "mean return" in run(
        "site/bin/canter", "train", "ppo", "CartPole-v1", "total_frames=1", **site
    )


def test_the_walk_through_shows_the_example_as_it_is():
    example = (ROOT / "examples/own_algorithm.py").read_text()
    loss, algorithm = pages.blocks((ROOT / "docs/own-algorithm.md").read_text())[1:3]
    assert example.endswith(f"{loss[1]}\n\n{algorithm[1]}")
