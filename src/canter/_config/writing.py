"""Settings as YAML that reads back as the same values."""

import textwrap
from collections.abc import Mapping
from typing import Any

import yaml

from canter._config.base import Group, plain
from canter._config.text import is_bare_text


class _Writer(yaml.SafeDumper):
    """Quotes all text that YAML 1.1 or canter would read as something else."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, text: str) -> yaml.ScalarNode:
        style = None if is_bare_text(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_list(self, items: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Writer.add_representer(str, _Writer.represent_str)
_Writer.add_representer(list, _Writer.represent_list)


def as_yaml(values: Mapping[str, object]) -> str:
    return yaml.dump(dict(values), Dumper=_Writer, sort_keys=False, width=2**20)


def commented(config: Group) -> str:
    """Every setting as YAML, below what its field's docstring says."""
    blocks = []
    for key, field in type(config).model_fields.items():
        value = getattr(config, key)
        lines = textwrap.wrap(" ".join((field.description or "").split()), 94)
        text = "".join(f"# {line}\n" for line in lines)
        if isinstance(value, Group):
            blocks.append(f"{text}{key}:\n{textwrap.indent(commented(value), '  ')}")
        else:
            blocks.append(text + as_yaml({key: plain(value)}))
    return "".join(blocks)
