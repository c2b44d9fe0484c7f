"""Runs any tests with emulated kernels: `pytest -p tests.emulator.plugin --emulate thread ...`."""

import pytest

from tests.emulator import SANITIZERS, emulate


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=SANITIZERS, default="thread")


@pytest.fixture(autouse=True)
def emulator(request):
    with emulate(request.config.getoption("--emulate")) as running:
        yield running
