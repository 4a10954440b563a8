import errno
import hashlib
import multiprocessing
import os
import random
import time

import pytest

from endstop.engines import page_folder
from endstop.engines.page_folder import PageFolder, use_time

SIZE = 8000  # a file is then 8,192 bytes


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def page(number):
    return random.Random(number).randbytes(SIZE)


def read(folder, number):
    return bytes(buffer) if folder.read(key(number), buffer := bytearray(SIZE)) else None


def files(folder):
    return [path for path in folder.root.glob("*/*") if path.is_file()]


def test_a_page_comes_back_to_another_reader_and_only_its_owner_can_see_it(tmp_path):
    assert PageFolder(tmp_path / "new", 1 << 20).write(key(1), page(1), 1)
    folder = PageFolder(tmp_path / "new", 1 << 20)
    assert (read(folder, 1), read(folder, 2)) == (page(1), None)
    assert folder.path(key(1)).read_bytes().startswith(b"endstop-kv 1\n")
    assert {path.stat().st_mode & 0o077 for path in (folder.root, *folder.root.rglob("*"))} == {0}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1],
        lambda data, other: data + b"\0",
        lambda data, other: b"",
        lambda data, other: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:],
        lambda data, other: data.replace(b"kv 1", b"kv 2", 1),
        lambda data, other: other,
    ],
    ids=["cut", "longer", "empty", "one bit", "another version", "another page"],
)
def test_a_damaged_or_foreign_file_is_never_read_and_makes_way(tmp_path, damage):
    folder = PageFolder(tmp_path, 1 << 20)
    for number in (1, 2):
        folder.write(key(number), page(number), 1)
    folder.path(key(1)).write_bytes(damage(*(folder.path(key(number)).read_bytes() for number in (1, 2))))
    assert (read(folder, 1), folder.has(key(1)), folder.counts["damaged"]) == (None, False, 1)


def test_a_slow_reader_of_a_damaged_file_leaves_the_pages_that_were_written_again(tmp_path, monkeypatch):
    folder, readv = PageFolder(tmp_path, 1 << 20), os.readv
    folder.write(key(1), page(1), 1)
    folder.path(key(1)).write_bytes(b"damaged")

    def read_while_another_mends(*args):
        monkeypatch.undo()
        for number in (1, 2):
            folder.write(key(number), page(number), 1)
        return readv(*args)

    monkeypatch.setattr(os, "readv", read_while_another_mends)
    assert not folder.read(key(1), bytearray(SIZE), [key(2)])
    assert (read(folder, 1), read(folder, 2)) == (page(1), page(2))


def test_the_pages_used_longest_ago_go_first_and_a_sequence_loses_its_far_end(tmp_path):
    folder = PageFolder(tmp_path, 11 * SIZE)
    (users_file := tmp_path / "endstop-kv/00/notes").parent.mkdir(parents=True)
    users_file.write_text("mine")
    for number in range(14):  # two sequences of seven pages, of which the second is the newer
        folder.write(key(number), page(number), use_time(10**9 * (1 + number // 7), number % 7))
    assert [number for number in range(14) if folder.has(key(number))] == [0, 1, 2, *range(7, 14)]
    assert users_file.exists()


def keep_writing(parent, max_bytes, first):
    folder = PageFolder(parent, max_bytes)
    for number in range(first, first + 10**6):
        folder.write(key(number), page(number), time.time_ns())


def test_max_bytes_holds_for_several_writers_that_are_killed_in_mid_write(tmp_path):
    folder, max_bytes, numbers = PageFolder(tmp_path, 0), 40 * SIZE, {}
    for turn in range(5):
        firsts = [10**7 * (3 * turn + index) for index in range(3)]
        fork = multiprocessing.get_context("fork")
        writers = [fork.Process(target=keep_writing, args=(tmp_path, max_bytes, first)) for first in firsts]
        for writer in writers:
            writer.start()
        time.sleep(0.3)
        for writer in writers:
            writer.kill()
        for writer in writers:
            writer.join()
        assert max_bytes / 2 < sum(path.stat().st_size for path in files(folder)) <= max_bytes
        numbers |= {key(first + count).hex(): first + count for first in firsts for count in range(20_000)}
        whole = [numbers[path.name] for path in files(folder) if path.suffix != ".partial"]
        assert [read(folder, number) for number in whole] == list(map(page, whole))


def test_a_disk_that_is_missing_or_full_raises_nothing(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    folder = PageFolder(tmp_path / "file", 1 << 20)
    assert (folder.write(key(1), page(1), 1), read(folder, 1), folder.touch(key(1), 1)) == (False, None, False)

    folder = PageFolder(tmp_path, 1 << 20)
    for number in range(10):
        folder.write(key(number), page(number), number)

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(page_folder, "_header", no_space)
    assert not folder.write(key(10), page(10), 10)
    assert sorted(path.name for path in files(folder)) == sorted(key(number).hex() for number in range(1, 10))
