"""Runs the code on a page of the manual, block after block, in the working folder."""

import contextlib
import io
import re
import shlex
import textwrap
from pathlib import Path

import pytest
from toys import ROOT

from canter.cli import main
from canter.trainers import Trainer

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = "# Not run in CI"  # how a block that cannot run starts; the reason follows
LONG = 10_000  # frames; a longer run is stopped after one batch, or there if its page plots it


def blocks(text):
    """The language and the code of each block."""
    found = re.findall(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", text, re.MULTILINE)
    return [(language, textwrap.dedent(code)) for _, language, code in found]


def runnable(text):
    """Output, and shell blocks without a canter command, are left out."""
    return [
        (language, code)
        for language, code in blocks(text)
        if language != "text"
        and not code.startswith(NOT_RUN)
        and (language != "sh" or re.search(r"(^|-m )canter ", code, re.MULTILINE))
    ]


def run(text):
    """A block whose first line is a comment with a file's name is also written as that file."""
    Path("examples").symlink_to(ROOT / "examples")
    names = {"__name__": "__main__"}
    with _short_runs(LONG if "canter plot " in text else 1):
        for language, code in runnable(text):
            if file := re.match(r"# (\w+\.\w+)\n", code):
                Path(file[1]).write_text(code)
            if language == "python":
                exec(code, names)
            elif language == "sh":
                for line in code.replace("\\\n", "").splitlines():
                    _command(shlex.split(line, comments=True))
            else:
                assert language == "yaml", f"a block in {language!r} cannot be run:\n{code}"
                assert file, f"name the block's file:\n{code}"
                assert text.count(file[1]) > 1, f"nothing reads {file[1]}"
    return names


def _command(words):
    if not words:
        return
    assert words[0] == "canter", f"{words} cannot be run: give it a block of its own"
    words, file = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ended:
        main(words[1:])
    assert ended.value.code == 0, shlex.join(words)
    if file:
        Path(file).write_text(out.getvalue())


@contextlib.contextmanager
def _short_runs(frames):
    start = Trainer._open_run

    def stop(trainer):
        if trainer.frames >= frames:
            trainer.stop()

    def start_short(trainer, *args, **kwargs):
        start(trainer, *args, **kwargs)
        if trainer.config.total_frames > LONG:
            trainer.add_hook("update", stop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_open_run", start_short)
        patch.setattr("canter.experiments._running.usable_cores", lambda: 1)
        patch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
        yield
