"""Rewrites the tables of the pages on speed from the results of peers.py, and draws the chart."""

import argparse
import re
from pathlib import Path

import chart
import suite
from common import replace_file
from tables import RESULTS, load, tables

DOCS = Path(__file__).parent.parent / "docs"
PAGES = "benchmarks.md", "benchmark-tables.md"
BLOCK = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table: ).)*?<!-- end -->", re.DOTALL)


def filled(pages, results):
    made = dict.fromkeys(suite.GROUPS, "This has not been measured.") | tables(results)
    if odd := set(made) ^ set(BLOCK.findall("".join(pages))):
        raise ValueError(f"the pages' markers and the suite differ in {', '.join(sorted(odd))}")
    blocks = {name: f"<!-- table: {name} -->\n\n{x}\n\n<!-- end -->" for name, x in made.items()}
    return [BLOCK.sub(lambda found: blocks[found[1]], page) for page in pages]


def read(docs=DOCS):
    return [(docs / name).read_text(encoding="utf-8") for name in PAGES]


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=DOCS)
    args = parser.parse_args(words)
    try:
        if not (results := load(args.results)):
            raise ValueError(f"there are no results in {args.results}; run make bench-peers")
        texts = filled(read(args.docs), results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    picture = chart.draw(results)
    for name, text in zip(PAGES, texts, strict=True):
        replace_file(args.docs / name, text)
    replace_file(args.docs / "images/speed.png", picture)


if __name__ == "__main__":
    main()
