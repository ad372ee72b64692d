"""Times canter beside its peers. Run it in their environment, as `make bench-peers` does.

Each row replaces its own entry in the results as soon as it is done, so a run can be made in
pieces. The tables of all the results are written beside them, in Markdown.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import suite
import torch
import training
from common import hardware, replace_file
from suite import timing
from suite.rows import is_peer
from tables import RESULTS, load, tables

PACKAGES = "torch", "torchrl", "stable_baselines3", "sbx-rl", "rejax", "jax", "mctx", "cpprb"


def measure(group, row, labels, device, rounds=None, clock=time.perf_counter):
    """For each side: seconds a unit of work, and seconds of set-up; or why a peer fails."""
    found, timers, spent = {}, {}, {}
    first_calls = {label: 1 if label in row.slow else timing.FIRST_CALLS for label in labels}
    with timing.placed(group), contextlib.ExitStack() as stack:
        for label in labels:
            start = clock()
            try:
                run = stack.enter_context(timing.opened(row.sides[label], device))
                if not group.timed:
                    found[label] = {"figures": run()}
                    continue
                timers[label] = timing.Timer(run, group.seconds, clock, first_calls[label]).turn
            except Exception as error:
                if not is_peer(label) or isinstance(error, ImportError):
                    raise
                found[label] = {"error": f"{error!r:.120}"}
            spent[label] = clock() - start
        ready = clock() + group.lead_in
        while group.judged in timers and clock() < ready:
            timers[group.judged]()
        times = timing.take_turns(timers, rounds or group.rounds, row.slow)
    for label, own in times.items():
        call = statistics.median(own)
        set_up = max(0, spent[label] - first_calls[label] * call)
        found[label] = {"seconds": float(f"{call / row.units:.4g}"), "set_up": round(set_up, 1)}
    return {label: found[label] for label in labels}


def versions():
    found = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    places = [str(place) for place in training.rltools_home().glob("lib/*/site-packages")]
    for package in importlib.metadata.distributions(name="rltools", path=places):
        found["rltools"] = package.version
    return ", ".join(f"{name} {version}" for name, version in found.items())


def save(path, name, entry):
    results = load(path) | {name: entry}
    lines = [json.dumps({key: results[key]})[1:-1] for key in suite.ROWS if key in results]
    replace_file(path, "{\n" + ",\n".join(lines) + "\n}\n")


def run_rows(chosen, device, args):
    """Whether they all ran."""
    timing.settle()
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    about, fine = {"machine": hardware() + gpu, "versions": versions()}, True
    for name, labels in chosen.items():
        (group, row), start = suite.ROWS[name], time.perf_counter()
        cpu_time = args.cpu_time and not group.parallel
        clock = time.process_time if cpu_time else time.perf_counter
        try:
            sides = measure(group, row, labels, device, args.rounds, clock)
        except Exception:
            print(f"{name} failed, and keeps any earlier result:\n{traceback.format_exc()}")
            fine = False
        else:
            save(args.results, name, {"sides": sides, "cpu_time": cpu_time, **about})
            print(f"{time.perf_counter() - start:5.1f} s  {name}", flush=True)
    return fine


def part_of(name):
    return name.partition("/")[0]


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", default=[], help=suite.PATTERNS)
    parser.add_argument("--skip", nargs="*", default=[], help="likewise, to leave out")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON file to update")
    parser.add_argument("--rounds", type=int, help="turns for each side, in place of the table's")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for one-core rows on a busy machine"
    )
    parser.add_argument("--list", action="store_true", help="only name the chosen rows")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    words = sys.argv[1:] if words is None else words
    args = parser.parse_args(words)
    try:
        device, chosen = timing.device_named(args.device), suite.select(args.rows, args.skip)
        load(args.results)
    except ValueError as error:
        parser.error(str(error))
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds is at least 1")
    if args.list:
        print("\n".join(f"{name}: {' | '.join(labels)}" for name, labels in chosen.items()))
        return 0
    if args.part:
        own = {name: labels for name, labels in chosen.items() if part_of(name) == args.part}
        return 0 if run_rows(own, device, args) else 1
    # A process for each part: JAX's threads and a crash stay in it.
    parts = [part for part, _ in itertools.groupby(chosen, part_of)]
    command = [sys.executable, __file__, *words, "--part"]
    failed = [part for part in parts if subprocess.run([*command, part]).returncode]
    made = tables(load(args.results))
    markdown = "\n".join(f"## {name}\n\n{table}\n" for name, table in made.items())
    replace_file(args.results.with_suffix(".md"), markdown)
    for name in dict.fromkeys(suite.ROWS[name][0].name for name in chosen):
        print(f"\n## {name}\n\n{made.get(name, 'No results.')}")
    return f"rows failed in {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
