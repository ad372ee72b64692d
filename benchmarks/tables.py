"""The results of peers.py as Markdown tables."""

import json
import re
import statistics
from pathlib import Path

import suite
from common import table
from suite.rows import is_ours, is_peer

RESULTS = Path(__file__).with_name("results.json")


def load(path):
    try:
        results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        if all(isinstance(entry["sides"], dict) for entry in results.values()):
            return results
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{path} does not hold benchmark results")


def measured(group, results):
    """The group's rows that have results, each with its entry."""
    names = {f"{group.name}/{row.name}": row for row in group.rows}
    return [(row, results[name]) for name, row in names.items() if name in results]


def best(sides, prefix):
    """The least time among the sides whose labels start so, or None."""
    found = (side.get("seconds") for label, side in sides.items() if label.startswith(prefix))
    return min(filter(None, found), default=None)


def our_time(group, sides):
    """The time of canter's side that counts, or None."""
    return sides.get(group.judged, {}).get("seconds") if group.judged else best(sides, "canter")


def ratio(group, sides, against):
    ours, theirs = our_time(group, sides), best(sides, against)
    return ours and theirs and theirs / ours


def number(value):
    """Three significant digits."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def times(value):
    return f"{number(value)}x" if value else ""


def verdict(value, target):
    return f"{target:g}x, {'met' if value >= target else '**missed**'}" if value and target else ""


def figure(side, unit):
    if "error" in side:
        return "fails"
    return number(1 / side["seconds"] if unit.endswith("/s") else side["seconds"] * 1e6)


def means(group, rows):
    """The geometric mean of each ratio that has a target for it, once every row is measured."""
    ratios = {k: [ratio(group, entry["sides"], k) for _, entry in rows] for k in group.mean_targets}
    whole = len(rows) == len(group.rows)
    return {k: statistics.geometric_mean(x) for k, x in ratios.items() if whole and all(x)}


def side_by_side(group, rows):
    """A line for each row, and a column for each side."""
    labels = dict.fromkeys(label for _, entry in rows for label in entry["sides"])
    labels = sorted(labels, key=lambda label: (not is_ours(label), not is_peer(label)))
    against = list(dict.fromkeys(key for row, _ in rows for key in row.targets))
    aimed = {key for row, _ in rows for key in row.targets if row.targets[key]}
    aimed |= set(group.mean_targets)

    def ratios(values, targets):
        for key in against:
            yield times(values.get(key))
            if key in aimed:
                yield verdict(values.get(key), targets.get(key))

    def cell(side):
        set_up = f" ({side['set_up']:.0f} s)" if side.get("set_up", 0) >= 2 else ""
        return figure(side, group.unit) + set_up if side else ""

    lines = []
    for row, entry in rows:
        sides = entry["sides"]
        found = ratios({key: ratio(group, sides, key) for key in row.targets}, row.targets)
        lines.append([row.name, *(cell(sides.get(k, {})) for k in labels), *found])
    if found := means(group, rows):
        lines.append(["Geometric mean", *[""] * len(labels), *ratios(found, group.mean_targets)])
    columns = [group.unit, *labels]
    for key in against:
        several = sum(label.startswith(key) for label in labels) > 1
        columns += [f"Over {key}" + " at its best" * several, *["Target"] * (key in aimed)]
    return table(columns, lines)


def best_threads(sides):
    """Of sides that differ only in their number of threads, the fastest."""
    kept = {}
    for label in sorted(sides, key=lambda label: sides[label].get("seconds", float("inf"))):
        kept.setdefault(re.sub(r", \d+ threads?$", "", label), label)
    return {label: side for label, side in sides.items() if label in kept.values()}


def one_below_another(group, rows):
    """A line for each side. A target stands by the fastest side that it applies to."""
    lines = []
    for row, entry in rows:
        sides, name = entry["sides"], row.name
        for label, side in best_threads(sides).items():
            over = None if is_ours(label) else ratio(group, sides, label)
            aims = [x for k, x in row.targets.items() if best(sides, k) == side.get("seconds")]
            cells = figure(side, group.unit), side.get("set_up", ""), times(over)
            lines.append([name, label, *cells, verdict(over, max(filter(None, aims), default=0))])
            name = ""
    return table(["Workload", "Library", group.unit, "Set-up, s", "canter is", "Target"], lines)


def within_limits(group, rows):
    lines = []
    for row, entry in rows:
        *values, limit = entry["sides"]["canter"]["figures"].values()
        judged = f"{limit:,.1f}, {'met' if values[-1] <= limit else '**missed**'}"
        lines.append([row.name, *(f"{value:,.1f}" for value in values), judged])
    return table([group.unit, *rows[0][1]["sides"]["canter"]["figures"]], lines)


def source(group, rows):
    def where(entry):
        clock = ", in CPU time" if entry["cpu_time"] else ""
        return f"{entry['machine']}, with {entry['versions'].partition(',')[0]}{clock}"

    names = {}
    for row, entry in rows:
        names.setdefault(where(entry), []).append(row.name)
    told_apart = len(names) > 1 and group.name == "training"  # whose rows are often run singly
    machines = "; and on ".join(
        place + f" ({'; '.join(own)})" * told_apart for place, own in names.items()
    )
    lacking = len(group.rows) - len(rows)
    note = f" {lacking} of its {len(group.rows)} rows have not been measured." if lacking else ""
    return f"`make bench-peers ROWS={group.name}` on {machines}.{note}"


def missed(results):
    """How many targets are met, and a table of the others."""
    judged = []
    for group in suite.GROUPS.values():
        rows = measured(group, results)
        for row, entry in rows:
            for key, target in row.targets.items():
                over = ratio(group, entry["sides"], key)
                judged.append((f"{group.name}/{row.name}", key, over, target))
        for key, mean in means(group, rows).items():
            judged.append((f"{group.name}, geometric mean", key, mean, group.mean_targets[key]))
    judged = [line for line in judged if all(line)]
    short = [(name, key, times(x), f"{aim:g}x") for name, key, x, aim in judged if x < aim]
    count = f"{len(judged) - len(short)} of the {len(judged)} measured speed targets are met."
    columns = "Missed", "Against", "canter is", "Target"
    return f"{count}\n\n{table(columns, short)}" if short else count


def lost(results):
    """Every row in which a peer is faster."""
    lines = [
        (name, label, times(over))
        for name, entry in results.items()
        if name in suite.ROWS
        for label in best_threads(entry["sides"])
        if is_peer(label) and "seconds" in entry["sides"][label]
        if (ours := our_time(suite.ROWS[name][0], entry["sides"]))
        and (over := entry["sides"][label]["seconds"] / ours) < 1
    ]
    columns = "A peer is faster in", "Peer", "canter is"
    return table(columns, lines) if lines else "No peer is faster in any row that was measured."


def tables(results):
    """By name: the summaries, and the table of each group that has results."""
    used = dict.fromkeys(x for entry in results.values() for x in entry["versions"].split(", "))
    made = {"missed": missed(results), "lost": lost(results)}
    made["versions"] = f"The versions are {', '.join(used)}."
    for group in suite.GROUPS.values():
        if rows := measured(group, results):
            form = one_below_another if group.name == "training" else side_by_side
            form = form if group.timed else within_limits
            made[group.name] = f"{form(group, rows)}\n\n{source(group, rows)}"
    return made
