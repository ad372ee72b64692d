"""A report as HTML, Markdown, LaTeX or CSV. Names stay text in each."""

import base64
import csv
import html
import io
import math
import re
from collections.abc import Callable, Iterable

from canter._runs.metrics import as_label
from canter.experiments._comparison import Comparison, Table, Value, text
from canter.experiments._statistics import Estimate

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
div { overflow-x: auto; } img { width: 100%; } ul { color: #444; padding-left: 1.2rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: left; }
th { border-bottom-color: #555; } .number { text-align: right; white-space: nowrap; }
"""
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
}


def numeric(table: Table) -> list[bool]:
    """For each column, whether it is aligned as numbers are."""
    return [not any(isinstance(x, str) for x in own) for own in zip(*table.rows, strict=True)]


def as_html(comparison: Comparison, svg: bytes) -> str:
    def row(tag: str, cells: Iterable[Value], table: Table) -> str:
        kinds = (' class="number"' * own for own in aligned[table.title])
        pairs = zip(kinds, map(html.escape, map(text, cells)), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    aligned = {table.title: numeric(table) for table in comparison.tables}
    parts = [
        f"<h2>{table.title}</h2><div><table>{row('th', table.columns, table)}\n"
        + "\n".join(row("td", own, table) for own in table.rows)
        + "</table></div>"
        for table in comparison.tables
    ]
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    notes = "".join(f"<li>{html.escape(note)}</li>" for note in comparison.notes)
    parts[1:1] = [
        f"<ul>{notes}</ul><h2>Curves</h2>",
        f'<img src="{source}" alt="Learning curves and final scores, with their intervals">',
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Report</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<style>{_STYLE}</style><h1>Report</h1>\n" + "\n".join(parts) + "\n</html>\n"
    )


def as_markdown(comparison: Comparison) -> str:
    def escaped(value: Value) -> str:
        if not isinstance(value, str):
            return text(value)
        return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(value, quote=False))

    lines = []
    for table in comparison.tables:
        head, *rows = (
            f"| {' | '.join(map(escaped, own))} |" for own in (table.columns, *table.rows)
        )
        rule = "".join(f"|---{':' * own}" for own in numeric(table))
        lines += [f"## {table.title}", "", head, f"{rule}|", *rows, ""]
    return "\n".join([*lines, *(f"- {escaped(note)}" for note in comparison.notes), ""])


def as_latex(comparison: Comparison) -> str:
    """Tables for `\\input`, which need the package booktabs."""

    def escaped(value: Value) -> str:
        found = "".join(_LATEX.get(sign, sign) for sign in text(value))
        return found.replace("--", "-{}-") if isinstance(value, str) else found.replace("-", "$-$")

    lines = []
    for table in comparison.tables:
        head, *rows = (
            " & ".join(map(escaped, own)) + r" \\" for own in (table.columns, *table.rows)
        )
        kinds = "".join("lr"[own] for own in numeric(table))
        kinds = (
            kinds[:-1] + r"p{0.55\linewidth}" if table.columns[-1] in ("Values", "Cause") else kinds
        )
        notes = comparison.notes if table is comparison.finals else []
        caption = " ".join(map(escaped, [f"{table.title}.", *notes]))
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{kinds}}}", r"\toprule", head, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def as_csv(comparison: Comparison) -> str:
    """The final scores, in full precision."""

    def cells(value: Value) -> list[object]:
        if isinstance(value, Estimate):
            return ["" if math.isnan(x) else x for x in value]
        return [as_label(value) if isinstance(value, str) else value]

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    names = ["env", "setting", "runs", "failed", "unfinished", "iqm", "iqm_low", "iqm_high"]
    writer.writerow([*names, "mean", "median"])
    for *counts, estimate, mean, median in comparison.finals.rows:
        values = (*counts, estimate or Estimate(*[math.nan] * 3), mean, median)
        writer.writerow([cell for value in values for cell in cells(value)])
    return file.getvalue()


TEXTS: dict[str, Callable[[Comparison], str]] = {
    ".md": as_markdown,
    ".tex": as_latex,
    ".csv": as_csv,
}
