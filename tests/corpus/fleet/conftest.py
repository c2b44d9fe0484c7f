"""Stores on both back ends, and drafters that are closed before them."""

import os
from contextlib import ExitStack

import pytest

from tests.drafter.tools import small_drafter
from tests.redis_server import PROGRAM, RedisServer


@pytest.fixture
def start_redis():
    if not PROGRAM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    with ExitStack() as servers:
        yield lambda *options: servers.enter_context(RedisServer(*options))


@pytest.fixture
def server(start_redis):
    return start_redis()


@pytest.fixture
def file_store(tmp_path):
    return str(tmp_path / "history.db")


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    if request.param == "redis":
        return request.getfixturevalue("server").url
    return request.getfixturevalue("file_store")


@pytest.fixture
def replica():
    """Name it after the store, so that it ends first."""
    with ExitStack() as drafters:

        def start(store, device="cpu", **options):
            return drafters.enter_context(small_drafter(device, history_store=store, **options))

        yield start
