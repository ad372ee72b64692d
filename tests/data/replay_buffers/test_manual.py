import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs" / "replay.md"


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(example, names)
    assert (tmp_path / "saved-buffer" / "replay.canter").exists()
    assert names["dataset"].sample().shape == (256,)
