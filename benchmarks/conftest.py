"""Gives pytest-benchmark every side of the suite that needs no peer."""

import pytest
import suite
from suite import timing
from suite.rows import is_peer


def pytest_addoption(parser):
    parser.addoption("--rows", nargs="*", default=[], help=suite.PATTERNS)
    parser.addoption("--skip", nargs="*", default=[], help="likewise, to leave out")
    parser.addoption("--device", default="cpu", help="cpu, cuda or cuda:N")


def pytest_configure(config):
    timing.settle()
    try:
        config.device = timing.device_named(config.option.device)
        config.chosen = suite.select(config.option.rows, config.option.skip)
    except ValueError as error:
        raise pytest.UsageError(error) from None


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.chosen
    sides = [(name, label) for name in chosen for label in chosen[name] if not is_peer(label)]
    metafunc.parametrize(("name", "label"), sides, ids=["/".join(side) for side in sides])


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, figures in report.user_properties:
            terminalreporter.line(f"{name}: {figures}")
