"""Stores that are down, slow, full, restarted, damaged or someone else's."""

import logging
import os
import signal
import sqlite3
import stat as file_modes
import struct
import sys
import traceback
import zlib
from contextlib import closing
from pathlib import Path

import pytest

import draftgram as dg
from draftgram.corpus.fleet import exchange, redis_backend
from draftgram.corpus.fleet.backend import Append
from draftgram.corpus.fleet.records import RecordBuilder
from draftgram.integrations.metrics import metric_families
from draftgram.integrations.reports import CorpusReport
from tests.corpus.fleet.tools import (
    TEXTS,
    Tokenizer,
    decode,
    erase,
    opened,
    random_texts,
    recites,
    stat,
    stored,
    synchronize,
)
from tests.corpus.store.test_ranks import processes
from tests.corpus.store.tools import wait_until
from tests.drafter.tools import VOCAB, respond, small_drafter
from tests.redis_server import free_port


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(exchange, "_RETRY_SECONDS", 0.02)


def execute(path, *statement):
    with closing(sqlite3.connect(path, 60)) as database, database:
        return database.execute(*statement).fetchall()


def test_steps_go_on_while_redis_is_paused_and_nothing_is_stored_twice(
    server, replica, monkeypatch
):
    monkeypatch.setattr(redis_backend, "TIMEOUT_SECONDS", 0.2)
    first, second = replica(server.url), replica(server.url)
    synchronize(first, second)
    with server.paused():
        list(decode(first, TEXTS[0]))
        wait_until(lambda: not stat(first, "connected"))
        assert recites(first, TEXTS[0])
        with pytest.raises(TimeoutError, match=r"not yet in step with unix://.*Timeout"):
            first.history.synchronize(0.1)
    synchronize(first, second)
    assert recites(second, TEXTS[0])
    assert stored(server.url) == [TEXTS[0]]
    wait_until(lambda: stat(first, "connected"))


def test_an_append_whose_answer_was_lost_counts_once(server, replica):
    replica(server.url)
    with opened(server.url) as store:
        append = Append([(3, record())], store.header().epoch, (7, 0))
        assert all(store.backend.append(append, store.retention) for _ in range(2))
        assert store.header().total == 3


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_drafters_outlive_a_redis_that_is_killed(server, replica, has_snapshot):
    first, second = replica(server.url), replica(server.url)
    respond(first, TEXTS[0])
    synchronize(first)
    if has_snapshot:
        server.client().save()
    respond(first, TEXTS[1] + TEXTS[3])
    synchronize(first, second)
    server.kill()
    list(decode(first, TEXTS[2]))
    wait_until(lambda: stat(first, "errors") and stat(second, "errors"))
    server.start()
    synchronize(first, second)
    assert all(recites(second, text) for text in TEXTS[:3])
    assert stored(server.url) == [TEXTS[0], TEXTS[2]][not has_snapshot :]
    assert stat(second, "taken_tokens") == 160


def test_a_drafter_leaves_a_primary_that_has_been_demoted(start_redis, replica):
    port = free_port()
    old, new = start_redis(), start_redis("--port", str(port))
    # As after a failover, the store's name comes to stand for another server.
    name = old.socket.with_name("primary")
    name.symlink_to(old.socket)
    drafter = replica(f"unix://{name}")
    synchronize(drafter)
    name.unlink()
    name.symlink_to(new.socket)
    old.client().replicaof("127.0.0.1", port)
    respond(drafter, TEXTS[0])
    synchronize(drafter)
    assert stored(new.url) == [TEXTS[0]]


def test_a_store_that_is_down_at_the_start_is_joined_later(server, replica, caplog):
    server.kill()
    drafter = replica(server.url, history_bytes=1 << 15)
    assert "the history store fails" in caplog.text
    for text in random_texts(10, 100):
        respond(drafter, text)
    server.start()
    synchronize(drafter)
    kept = len(drafter.history.log)
    assert (stat(drafter, "sent_tokens"), stat(drafter, "dropped_outgoing_tokens")) == (
        kept,
        1000 - kept,
    )
    assert stored(server.url)[-1] == text


def test_a_full_redis_gives_up_old_records_and_can_be_erased(server, replica):
    drafter, texts = replica(server.url, history_bytes=1 << 25), random_texts(300, 500)
    for text in texts[:-1]:
        respond(drafter, text)
    synchronize(drafter)
    client = server.client()
    client.config_set("maxmemory", client.info()["used_memory"] - 200_000)
    respond(drafter, texts[-1])
    synchronize(drafter)
    left = stored(server.url)
    assert left[-1] == texts[-1]
    assert 0 < len(left) < len(texts)
    synchronize(replica(server.url))
    drafter.close()
    client.config_set("maxmemory", 1)
    assert erase(server.url) == sum(map(len, left))


def test_a_locked_file_holds_up_neither_steps_nor_reading(file_store, replica):
    first, second = replica(file_store), replica(file_store)
    respond(first, TEXTS[0])
    synchronize(first)
    with closing(sqlite3.connect(file_store, 60)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        list(decode(second, TEXTS[1]))
        wait_until(lambda: recites(second, TEXTS[0]) and stat(second, "errors"))
    synchronize(second)
    assert stored(file_store) == TEXTS[:2]


def test_a_deleted_file_is_made_anew(file_store, replica):
    first, second = replica(file_store), replica(file_store)
    respond(first, TEXTS[0])
    synchronize(first, second)
    for suffix in ("-wal", "-shm", ""):
        os.unlink(file_store + suffix)
    respond(first, TEXTS[1])
    synchronize(first, second)
    assert stored(file_store) == [TEXTS[1]]
    assert recites(second, TEXTS[1])


def write_for_ever(store):
    drafter = small_drafter("cpu", history_store=store, history_bytes=1 << 24)
    while True:
        for text in TEXTS:
            respond(drafter, text)
        drafter.history.synchronize()


def test_killed_writers_damage_nothing(store, replica):
    reader = replica(store)
    for turn in range(1, 3):
        writer = processes.Process(target=write_for_ever, args=(store,), daemon=True)
        writer.start()
        wait_until(lambda: reader.sync() or stat(reader, "taken_tokens") > 20_000 * turn)  # noqa: B023
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
    respond(reader, TEXTS[9][::-1])
    synchronize(reader)
    *theirs, own = stored(store)
    assert own == TEXTS[9][::-1]
    assert all(any(text[: len(part)] == part for text in TEXTS) for part in theirs)
    assert (stat(reader, "damaged_records"), stat(reader, "taken_tokens")) == (
        0,
        sum(map(len, theirs)),
    )


def record(tokens=(1, 2, 3), start=0, count=3, salt=1):
    builder = RecordBuilder(5, salt)
    builder.add(9, start, count, struct.pack(f"<{len(tokens)}i", *tokens))
    return builder.pack()


def resealed(data):
    return zlib.crc32(data[4:]).to_bytes(4, "little") + data[4:]


BAD_RECORDS = [
    b"",
    b"text",
    record()[:-4],
    record()[:-1] + b"\x01",
    resealed(record()[:-1]),
    resealed(record()[:20] + b"\xff" * 4 + record()[24:]),
    record(tokens=(1, 2, VOCAB)),
    record(tokens=(1, 2, -1)),
    record(start=4),
    record(count=2),
    record(tokens=[1] * 300, count=300),
    record(salt=0),
]


def test_bad_records_are_skipped_and_counted(store, replica):
    first, second = replica(store), replica(store)
    respond(first, TEXTS[0])
    synchronize(first)
    with opened(store) as found:
        append = Append([(3, data) for data in BAD_RECORDS], found.header().epoch, (7, 0))
        found.backend.append(append, found.retention)
    respond(first, TEXTS[1])
    synchronize(first, second)
    assert (stat(second, "damaged_records"), stat(second, "taken_tokens")) == (len(BAD_RECORDS), 80)
    assert stored(store) == TEXTS[:2]


def test_another_programs_entries_in_the_stream_are_skipped_and_trimmed(server, replica):
    key, client = "draftgram:{default}:records", server.client()
    drafter = replica(f"{server.url}?max_tokens=50")
    respond(drafter, TEXTS[0])
    synchronize(drafter)
    for fields in ({"hello": "world"}, {"first": "9" * 18, "record": "x"}):
        client.xadd(key, fields)
    wait_until(lambda: stat(drafter, "damaged_records") == 2)
    respond(drafter, TEXTS[1])
    synchronize(drafter)
    assert (client.xlen(key), stored(server.url)) == (1, [TEXTS[1]])


def test_damaged_pages_of_a_file_cost_only_their_records(file_store, replica):
    with replica(file_store) as before:
        for text in (texts := random_texts(60, 200)):
            respond(before, text)
            synchronize(before)
    with open(file_store, "r+b") as file:
        file.seek(os.path.getsize(file_store) // 8192 * 4096)
        file.write(b"\xff" * 4096)
    after = replica(file_store)
    synchronize(after)
    assert stat(after, "damaged_records") > 0
    assert 45 * 200 <= stat(after, "taken_tokens") < 60 * 200
    assert recites(after, texts[0])
    assert recites(after, texts[-1])


def test_another_tokenizer_or_vocabulary_is_refused_by_name(store, replica):
    replica(store)
    replica(store, tokenizer=Tokenizer("first"))
    replica(store)
    with pytest.raises(dg.CorpusError, match=r"is for another tokenizer \(first\)"):
        replica(store, tokenizer=Tokenizer("second"))
    with pytest.raises(dg.CorpusError, match=f"its vocab_size is {VOCAB}, not 77"):
        dg.Drafter(77, 1, 8, device="cpu", history_bytes=1 << 16, history_store=store)


def test_a_newer_format_is_refused_also_by_a_running_drafter(file_store, replica):
    running = replica(file_store)
    execute(file_store, "UPDATE header SET value = '2' WHERE name = 'version'")
    for attempt in (lambda: replica(file_store), running.history.synchronize):
        with pytest.raises(dg.CorpusError, match="format version 2, newer than the 1"):
            attempt()
    assert not recites(running, TEXTS[0])


def test_other_files_are_refused_and_left_as_they_are(tmp_path, replica):
    text, database = tmp_path / "notes.txt", tmp_path / "other.db"
    text.write_text("Some notes.\n" * 50)
    execute(database, "CREATE TABLE records (name)")
    before = text.read_bytes(), database.read_bytes()
    for path, cause in {
        text: "is not a history store",
        database: "another program's database",
        tmp_path: "not a regular file",
        tmp_path / "missing/history.db": "its folder is missing",
    }.items():
        with pytest.raises(dg.CorpusError, match=cause):
            replica(path)
    assert (text.read_bytes(), database.read_bytes()) == before


def test_the_files_are_private_and_keep_no_erased_text(file_store, replica):
    old = os.umask(0)
    try:
        drafter = replica(file_store)
        respond(drafter, TEXTS[0])
        synchronize(drafter)
    finally:
        os.umask(old)
    files, text = [*Path(file_store).parent.iterdir()], struct.pack("<40i", *TEXTS[0])
    assert [file_modes.S_IMODE(file.stat().st_mode) for file in files] == [0o600] * 3
    drafter.close()
    assert text in Path(file_store).read_bytes()
    erase(file_store, "")
    assert not any(text in file.read_bytes() for file in Path(file_store).parent.iterdir())


def test_stores_of_one_redis_stay_apart(server, replica):
    drafter = replica(f"{server.url}?name=other")
    respond(drafter, TEXTS[0])
    synchronize(drafter, replica(server.url))
    assert (stored(server.url), stored(f"{server.url}?name=other")) == ([], [TEXTS[0]])


def test_a_url_that_asks_for_decoded_responses_works(server, replica):
    first, second = (replica(f"{server.url}?decode_responses=True") for _ in range(2))
    respond(first, TEXTS[0])
    synchronize(first, second)
    assert recites(second, TEXTS[0])


def test_a_password_opens_the_store_and_appears_nowhere(start_redis, replica, caplog):
    caplog.set_level(logging.DEBUG)
    port = free_port()
    server = start_redis("--requirepass", "s3cret/@right", "--port", str(port))
    good = [
        f"redis://:s3cret%2F%40right@127.0.0.1:{port}/0",
        f"{server.url}?password=s3cret%2F%40right",
    ]
    first, second, locked_out = map(
        replica, [*good, f"redis://default:s3cret-wrong@127.0.0.1:{port}"]
    )
    respond(first, TEXTS[0])
    synchronize(first, second)
    assert recites(second, TEXTS[0])
    with pytest.raises(dg.CorpusError) as refusal:
        dg.Drafter(77, 1, 8, device="cpu", history_bytes=1 << 16, history_store=good[0])
    with pytest.raises(TimeoutError, match="invalid username-password") as timeout:
        locked_out.history.synchronize(0)
    server.kill()
    wait_until(lambda: stat(first, "errors") and stat(second, "errors"))
    shown = [caplog.text, *(traceback.format_exception_only(e.value) for e in (refusal, timeout))]
    for drafter in (first, second, locked_out):
        shown += [*metric_families(CorpusReport.of(drafter)), vars(drafter.history.sharing)]
    assert f"127.0.0.1:{port}" in caplog.text
    assert "s3cret" not in str(shown)


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("redis://:s3cret/x@127.0.0.1:1", "must look like"),
        ("redis://:12?s3cret@127.0.0.1:1", "must look like"),
        ("redis://user:1#s3cret@127.0.0.1:1", "must look like"),
        ("redis://user:s3cret", "must look like"),
        ("redis:/:s3cret@127.0.0.1:1", "must look like"),
        ("unix://:s3cret@folder/redis.sock", "must look like"),
        ("valkey://:s3cret@127.0.0.1:1", "not valkey://"),
        ("redis://127.0.0.1:1?s3cret=1", "has an option that is neither"),
        ("redis://:s3cret@127.0.0.1:1?name=a b", "name must be"),
        ("redis://:s3cret@127.0.0.1:1?max_tokens=0", "max_tokens must be"),
        ("localhost:6379", "looks like a server's address"),
        (":s3cret@localhost/0", "looks like a server's address"),
        ("history.db?max_age=1week", "max_age must be"),
        ("history.db?name=a", "takes only the options"),
        ("", "path is empty"),
        (7, "must be a path or a URL, not int"),
    ],
)
def test_a_bad_name_is_refused_without_quoting_it(store, cause):
    with pytest.raises(dg.InputError, match=cause) as caught:
        small_drafter("cpu", history_store=store)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_without_redis_py_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, redis_backend.__name__)
    with pytest.raises(dg.BackendError, match=r"install draftgram\[redis\]"):
        small_drafter("cpu", history_store=f"unix://{tmp_path}/redis.sock")
