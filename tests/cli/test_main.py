"""The entry point: help, version, and errors as one line."""

import subprocess
import sys

import pytest

import draftgram as dg
from draftgram.cli import doctor
from draftgram.cli.main import main


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert {"generate", "replay", "corpus", "doctor"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["doctor", "--bad"], ["generate", "Hi"]])
def test_a_usage_error_is_one_line(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("--help`)")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (dg.InputError("bad\n  value"), 2, "draftgram: bad value\n"),
        (dg.CorpusError("damaged"), 1, "draftgram: damaged\n"),
        (FileNotFoundError(2, "No such file", "a.txt"), 1, "draftgram: a.txt: No such file\n"),
        (OSError("offline"), 1, "draftgram: offline\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_errors_become_a_line_and_a_status(monkeypatch, capsys, error, status, message):
    def fail(args):
        raise error

    monkeypatch.setattr(doctor, "_run", fail)
    assert main(["doctor"]) == status
    assert capsys.readouterr().err == message


def test_python_dash_m_ends_quietly_when_its_reader_leaves():
    command = [sys.executable, "-m", "draftgram", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
