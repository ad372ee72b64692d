"""Markdown tables, and the machine that their figures come from."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path


def hardware():
    """A virtual machine may name only the family of its CPU, so the model's number is given too."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.*?)\s*: (.*)", info.read_text() if info.exists() else ""))
    name = fields.get("model name") or platform.processor() or platform.machine()
    name = re.sub(r"\((R|TM)\)| Processor", "", name)
    model = f" (model {fields['model']})" if "model" in fields else ""
    return f"{name}{model}, {os.cpu_count()} cores"


def text(words):
    """Markdown that shows `words` as they are, on one line."""
    # In a code span nothing is a link, a mention or an emoji. A table splits even that at a bar.
    words = " ".join(words.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if "`" in words else f"`{words}`"


def line(cells):
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def table(columns, rows):
    return "\n".join(line(cells) for cells in [columns, ["---"] * len(columns), *rows])


def header(*columns, packages=("torch", "torchrl")):
    """Print the hardware, the versions and the head of a table, for `row` to fill."""
    print(f"{hardware()}; " + ", ".join(f"{name} {version(name)}" for name in packages))
    print(f"\n{table(columns, [])}", flush=True)


def row(*cells):
    print(line(cells), flush=True)


def replace_file(path, content):
    """Write text or bytes, all or nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.replace(path)


def remembered(file, name, compute):
    """What `compute` gives, which `file` keeps, so that it is not worked out again."""
    lines = file.read_text().splitlines() if file and file.exists() else []
    if (found := dict(map(json.loads, lines)).get(name)) is None:
        found = compute()
        if file:
            with file.open("a") as out:
                print(json.dumps([name, found]), file=out)
    return found
