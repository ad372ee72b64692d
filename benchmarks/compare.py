"""Times canter at two commits, and writes a Markdown report for a pull request.

Both run this checkout's rows in this environment, so only their `src` differs. It exits with 1 if
a row fails on the head. A row that has become slower is only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import suite
from common import hardware, replace_file
from report import Comparison, report
from suite import timing
from suite.rows import is_ours

ROUNDS = 8


def git(repository, *words):
    done = subprocess.run(["git", "-C", repository, *words], capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"git cannot {words[0]} {words[-1]!r}: {done.stderr.strip()}")
    return done.stdout.strip()


def export(repository, revision, folder):
    """Put the commit's `src` in the folder, and return the commit's short name."""
    commit = git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    git(repository, "archive", "--output", folder.with_suffix(".zip"), commit, "src")
    shutil.unpack_archive(folder.with_suffix(".zip"), folder)
    return commit[:10]


def serve(folder, device):
    """A worker's life. A request names a side to set up, or is `null` for a turn of the last."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the rows print must not be taken for an answer
    if not Path(importlib.util.find_spec("canter").origin).is_relative_to(folder):
        sys.exit(f"canter is not imported from {folder}")
    timing.settle()
    with contextlib.ExitStack() as stack:
        for request in map(json.loads, sys.stdin):
            try:
                if request:
                    stack.close()
                    group, row = suite.ROWS[request[0]]
                    stack.enter_context(timing.placed(group))
                    run = stack.enter_context(timing.opened(row.sides[request[1]], device))
                    timer = timing.Timer(run, group.seconds)
                answer = {"seconds": timer.turn()}
            except Exception as error:
                traceback.print_exc()
                answer = {"error": f"{error!r:.200}"}
            print(json.dumps(answer), file=answers, flush=True)


class Failed(Exception):
    """Its arguments are "base" or "head", and the error there."""


class Worker:
    """A process that has one commit's canter. If it dies, the next row gets a new one."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.start()

    def start(self):
        path = os.pathsep.join(filter(None, [f"{self.folder}/src", os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, __file__, "--serve", "--device", self.device, self.folder],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, request=None):
        if self.process.returncode is not None:
            self.start()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise Failed(self.folder.name, f"the process ended with status {self.close()}")
        if "error" in (answer := json.loads(line)):
            raise Failed(self.folder.name, answer["error"])
        return answer["seconds"]

    def close(self):
        if self.process.returncode is None:
            self.process.communicate()
        return self.process.returncode


def measure(workers, side, row):
    """Add the turns of one pair of processes to the row."""
    for worker in workers.values():
        try:
            worker.ask(side)
        except Failed as failure:
            row.errors.update([failure.args])
    try:
        if not row.errors:
            times = timing.take_turns({k: worker.ask for k, worker in workers.items()}, ROUNDS)
            row.pairs.append(list(zip(times["base"], times["head"], strict=True)))
    except Failed as failure:
        row.errors.update([failure.args])


def compare(sides, pairs, start):
    """Rows that seem to have changed are given twice the pairs, before they are judged."""
    rows = {side: Comparison() for side in sides}
    for pair in range(2 * pairs):
        if pair == pairs:
            sides = [side for side in sides if rows[side].large]
        if not (sides := [side for side in sides if not rows[side].errors]):
            break
        print(f"pair {pair + 1} of processes: {len(sides)} rows", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            order = ("base", "head")[:: -1 if pair % 2 else 1]
            workers = {name: stack.enter_context(contextlib.closing(start(name))) for name in order}
            for side in sides:
                measure(workers, side, rows[side])
    return {"/".join(side).removesuffix("/canter"): row for side, row in rows.items()}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit, such as main")
    parser.add_argument("head", nargs="?", default="HEAD", help="HEAD, if not given")
    parser.add_argument("--rows", nargs="*", default=[], help=suite.PATTERNS)
    parser.add_argument("--skip", nargs="*", default=[], help="likewise, to leave out")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--pairs", type=int, default=5, help="of fresh processes for each row")
    parser.add_argument("--out", type=Path, help="a file for the report, which is printed too")
    parser.add_argument("--repository", default=Path(__file__).parent.parent, help="of the commits")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(words)
    if args.serve:
        return serve(args.base, timing.device_named(args.device))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name).resolve() for name in ("base", "head")}
        try:
            timing.device_named(args.device)
            chosen = suite.select(args.rows, args.skip)
            commits = [export(args.repository, vars(args)[k], x) for k, x in folders.items()]
        except ValueError as error:
            parser.error(str(error))
        timed = [name for name in chosen if suite.ROWS[name][0].timed]
        sides = [(name, label) for name in timed for label in chosen[name] if is_ours(label)]
        if not sides:
            parser.error("none of these rows times canter")
        if args.pairs < 2:
            parser.error("it takes at least 2 pairs to tell the noise")
        rows = compare(sides, args.pairs, lambda name: Worker(folders[name], args.device))
    markdown = report(rows, *commits, f"{hardware()}, {args.device}")
    print(markdown)
    if args.out:
        replace_file(args.out, markdown)
    return int(any("head" in row.errors for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
