"""A store in Redis or Valkey: a hash for the header, and a stream for the records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from draftgram.corpus.fleet.backend import (
    TIMEOUT_SECONDS,
    Append,
    Entry,
    Page,
    Position,
    StoreFault,
    StoreFull,
)
from draftgram.corpus.fleet.location import Location, Retention
from draftgram.kernels.errors import InputError

# In every script, KEYS are the header and the stream. ARGV starts with the retention where there
# is one: tokens, and milliseconds.
_TRIM = """
local function trim()
  local total = tonumber(redis.call('HGET', KEYS[1], 'total') or 0)
  local oldest = math.max(redis.call('TIME')[1] * 1000 - ARGV[2], 0)
  redis.call('XTRIM', KEYS[2], 'MINID', string.format('%d', oldest))
  -- The server does nothing else meanwhile, so a long trim is left for later calls to finish.
  for _ = 1, 1000 do
    local entry = redis.call('XRANGE', KEYS[2], '-', '+', 'COUNT', 1)[1]
    local first = entry and tonumber(entry[2][2])
    if not entry or first and first >= total - ARGV[1] and first <= total then return 1 end
    redis.call('XTRIM', KEYS[2], 'MAXLEN', redis.call('XLEN', KEYS[2]) - 1)
  end
  return 0
end
"""
# KEYS[3] holds the sender's last receipt. ARGV goes on with the epoch, the receipt, and pairs of
# a token count and a record.
_APPEND = """
if redis.call('GET', KEYS[3]) == ARGV[4] then return 1 end
if redis.call('HGET', KEYS[1], 'epoch') ~= ARGV[3] then return 0 end
local total, last = tonumber(redis.call('HGET', KEYS[1], 'total'))
for i = 5, #ARGV, 2 do
  local first = string.format('%d', total)
  last = redis.call('XADD', KEYS[2], '*', 'first', first, 'record', ARGV[i + 1])
  total = total + ARGV[i]
end
redis.call('HSET', KEYS[1], 'total', string.format('%d', total), 'last', last)
redis.call('SET', KEYS[3], ARGV[4], 'EX', 600)
redis.call('PEXPIRE', KEYS[2], ARGV[2])
trim()
return 1
"""
_COMPLETE_HEADER = """
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('DEL', KEYS[2]) end
for i = 1, #ARGV, 2 do redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""
# A full server lets a script go on once it has written, so it starts with a trim of nothing.
_BEGIN_EPOCH = """
redis.call('XTRIM', KEYS[2], 'MINID', 0)
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'epoch', ARGV[1]) end
"""


class RedisBackend:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._prefix = f"draftgram:{{{location.name}}}"
        self._keys = [f"{self._prefix}:header", f"{self._prefix}:records"]
        try:
            self._client: Any = redis.Redis.from_url(
                location.url or "",
                protocol=2,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError):
            raise InputError(
                f"{location.label} has an option that is neither max_tokens, max_age, name nor a "
                "valid one of redis-py's"
            ) from None
        script = self._client.register_script
        self._append, self._trim = script(_TRIM + _APPEND), script(_TRIM + "return trim()")
        self._complete_header, self._begin_epoch = script(_COMPLETE_HEADER), script(_BEGIN_EPOCH)

    def read(self, after: Position, limit: int) -> Page:
        with self._faults():
            # A full server would refuse a transaction.
            commands = self._client.pipeline(transaction=False).hgetall(self._keys[0])
            if limit:
                commands.xrange(self._keys[1], f"({after}", count=limit)
            header, *found = commands.execute()
        entries = []
        for position, fields in chain(*found):
            if fields.get(b"first") == header.get(b"total", b""):
                break  # It was appended after the header had been read.
            first = int(fields[b"first"]) if fields.get(b"first", b"").isdigit() else None
            entries.append(Entry(position.decode(), first, fields.get(b"record", b"")))
        return Page({_text(name): _text(value) for name, value in header.items()}, entries)

    def complete_header(self, fields: Mapping[str, str]) -> None:
        with self._faults():
            self._complete_header(self._keys, [*chain(*fields.items())])

    def append(self, append: Append, retention: Retention) -> bool:
        sender, number = append.receipt
        keys = [*self._keys, f"{self._prefix}:receipt:{sender:x}"]
        arguments: list[Any] = [*_limits(retention), append.epoch, number, *chain(*append.records)]
        with self._faults():
            return bool(self._append(keys, arguments))

    def trim(self, retention: Retention) -> None:
        with self._faults():
            while not self._trim(self._keys, _limits(retention)):
                pass

    def delete(self, positions: Sequence[Position]) -> None:
        with self._faults():
            self._client.xdel(self._keys[1], *positions)

    def begin_epoch(self, epoch: str) -> None:
        with self._faults():
            self._begin_epoch(self._keys, [epoch])

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ReadOnlyError):
                # After a failover, only a new connection reaches the new primary.
                self.close()
            # A pipeline puts its command before the cause.
            cause = self._location.redacted(error).rpartition("caused error: ")[2]
            fault = StoreFull if "'maxmemory'" in cause else StoreFault
            raise fault(f"{self._location.label}: {cause}") from None


def _limits(retention: Retention) -> list[int]:
    return [retention.tokens, int(retention.seconds * 1000)]


def _text(value: bytes) -> str:
    return value.decode(errors="replace")
