"""Talks to an emulator program. The sanitizers need a process of their own."""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
from typing import NamedTuple

SANITIZER_OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1",
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=512",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


class KernelFault(AssertionError):
    """A race, a stray access or a divergent barrier. The message is the sanitizer's report."""


class Counts(NamedTuple):
    """What a launch did to global memory. Only the "thread" build sees loads and stores."""

    bytes_read: int
    """Summed over threads, so a value that a whole block reads counts once per thread."""
    bytes_written: int
    sector_bytes: int
    """32 for each sector that a block touches: the traffic if a block's L1 forgot nothing."""
    atomics: int
    barriers: int
    """Of the block that has most, as are the chains."""
    load_chain: int
    """The longest series of loads, through barriers and warp operations, if no two overlap."""
    miss_chain: int
    """The same, counting only loads from a 128-byte line that the block has yet to fetch."""


class Process:
    def __init__(self, program):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | SANITIZER_OPTIONS,
        )

    def launch(self, kernel, blocks, image):
        """Runs kernel number `kernel` on a copy of the image, and copies its changes back."""
        self._send_numbers(kernel, blocks, len(image.regions))
        for address, size in image.regions:
            self._send_numbers(address, size)
            self._child.stdin.write((ctypes.c_char * size).from_address(address))
        self._send_numbers(len(image.relocations), *(n for row in image.relocations for n in row))
        self._child.stdin.flush()

        counts = Counts(*memoryview(self._receive(8 * len(Counts._fields))).cast("q"))
        results = {region: self._receive(region.size) for region in image.regions}
        # Largest first: other threads trust a buffer once a small counter says that it is written.
        for address, size in sorted(results, key=lambda region: -region.size):
            # Unchanged memory may be a read-only mapping.
            if (after := results[address, size]) != ctypes.string_at(address, size):
                ctypes.memmove(address, after, size)
        return counts

    def close(self):
        self._child.kill()
        self._child.wait()
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()
        self._child.stdout.close()
        self._log.close()

    def _send_numbers(self, *numbers):
        self._child.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def _receive(self, size):
        data = self._child.stdout.read(size)
        if len(data) < size:
            status = self._child.wait()
            self._log.seek(0)
            report = self._log.read().decode(errors="replace")
            raise KernelFault(f"the emulator ended with status {status}:\n{report[:8000]}")
        return data
