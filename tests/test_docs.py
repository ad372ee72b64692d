import os
import re
import runpy
import subprocess
import sys

import pytest
from toys import ROOT

from canter.trainers._recipes.registry import RECIPES

# The pages on clusters and language models are run by those packages' own tests.
PAGES = [
    str(page.relative_to(ROOT))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text() and page.stem not in ("cluster", "llm")
]


@pytest.mark.parametrize("page", PAGES)
def test_the_python_on_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, _, anchor in (
            x.partition("#") for x in re.findall(r"\]\(([^):]+)\)", page.read_text())
        ):
            text = (page.parent / target if target else page).read_text()
            headings = [
                h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            assert not anchor or anchor in headings, (page, target, anchor)


@pytest.mark.parametrize("recipe", RECIPES.values())
def test_every_key_says_what_it_means(recipe):
    assert all(field.description for field in recipe._config_class.model_fields.values())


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
