"""Memory that all the processes share. Each member writes only its own seat's entries, and reads everyone's."""

import fcntl
import math
import mmap
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import NamedTuple

_COLUMNS = 4
_NOTE_BYTES = 4 << 20  # room for every rank of the largest fleet; untouched pages take no memory
_NOTE_HEAD = struct.Struct("II")  # its length and checksum


class Standing(IntEnum):
    ABSENT = 0  # not listening
    UNREADY = 1
    READY = 2


class BoardFiles(NamedTuple):
    """Descriptors, which the members inherit."""

    memory: int
    bells: list[tuple[int, int]]  # a pipe for each seat

    @classmethod
    def create(cls, seats: int) -> "BoardFiles":
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            file.truncate(seats * (8 * _COLUMNS + _NOTE_BYTES))
            files = cls(os.dup(file.fileno()), [os.pipe() for _ in range(seats)])
        for descriptor in files.descriptors:
            os.set_blocking(descriptor, False)
        return files

    @property
    def descriptors(self) -> list[int]:
        return [self.memory, *(end for bell in self.bells for end in bell)]


class Board:
    def __init__(self, files: BoardFiles) -> None:
        self.seats, self._files = len(files.bells), files
        memory, width = memoryview(mmap.mmap(files.memory, 0)), 8 * self.seats
        running, waiting, standing, first = (memory[i * width : (i + 1) * width] for i in range(_COLUMNS))
        self.running, self.waiting, self.standing = running.cast("q"), waiting.cast("q"), standing.cast("q")
        self.first_waiting = first.cast("d")  # since when the head of each queue has waited, or infinity
        notes = memory[_COLUMNS * width :]
        self._notes = [notes[seat * _NOTE_BYTES : (seat + 1) * _NOTE_BYTES] for seat in range(self.seats)]

    def clear(self, seat: int) -> None:
        """Frees all that a process held. Only for a seat that is empty."""
        self.running[seat] = self.waiting[seat] = 0
        self.standing[seat], self.first_waiting[seat] = Standing.ABSENT, math.inf
        self.post(seat, b"")

    def post(self, seat: int, note: bytes) -> None:
        self._notes[seat][_NOTE_HEAD.size : _NOTE_HEAD.size + len(note)] = note
        _NOTE_HEAD.pack_into(self._notes[seat], 0, len(note), zlib.crc32(note))

    def read(self, seat: int) -> bytes | None:
        """None if the note is being written."""
        length, checksum = _NOTE_HEAD.unpack_from(self._notes[seat])
        note = bytes(self._notes[seat][_NOTE_HEAD.size : _NOTE_HEAD.size + length])
        return note if zlib.crc32(note) == checksum else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel frees the lock of a process that dies."""
        fcntl.lockf(self._files.memory, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._files.memory, fcntl.LOCK_UN)

    def bell(self, seat: int) -> int:
        """A descriptor that is readable from `ring` until `hush`."""
        return self._files.bells[seat][0]

    def ring(self, seat: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._files.bells[seat][1], b".")

    def hush(self, seat: int) -> None:
        with suppress(BlockingIOError):
            os.read(self.bell(seat), 4096)
