"""Rewrites the tables of docs/benchmarks.md from the results of peers.py, and draws the chart."""

import argparse
import re
from pathlib import Path

import chart
import suite
from common import replace_file
from tables import RESULTS, load, tables

DOCS = Path(__file__).parent.parent / "docs"
BLOCK = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table: ).)*?<!-- end -->", re.DOTALL)


def filled(page, results):
    made = dict.fromkeys(suite.GROUPS, "This has not been measured.") | tables(results)
    if odd := set(made) ^ set(BLOCK.findall(page)):
        raise ValueError(f"the page's markers and the suite differ in {', '.join(sorted(odd))}")
    return BLOCK.sub(lambda m: f"<!-- table: {m[1]} -->\n\n{made[m[1]]}\n\n<!-- end -->", page)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=DOCS)
    args = parser.parse_args(words)
    page = args.docs / "benchmarks.md"
    try:
        if not (results := load(args.results)):
            raise ValueError(f"there are no results in {args.results}; run make bench-peers")
        text = filled(page.read_text(encoding="utf-8"), results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    picture = chart.draw(results)
    replace_file(page, text)
    replace_file(args.docs / "images/speed.png", picture)


if __name__ == "__main__":
    main()
