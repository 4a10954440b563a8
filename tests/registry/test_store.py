import asyncio
import errno
import os
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest

from endstop.registry import recipe
from endstop.registry.client import RegistryClient
from endstop.registry.disk import DiskCache
from endstop.registry.recipe import Recipe
from tests.local import new_store


@dataclass(frozen=True)
class Shout(Recipe):
    kind = "grammar"
    word: str

    def inputs(self):
        return self.word

    async def build(self, registry):
        await asyncio.sleep(0.05)
        if not self.word:
            raise ValueError("nothing to shout")
        return self.word.upper().encode()

    def load(self, data):
        return data.decode()


def counts(store):
    return tuple(store.counts()["grammar"][name] for name in ("builds", "hits", "disk_hits"))


async def test_racing_replicas_share_one_build_and_then_keep_their_own_copy(tmp_path):
    store = new_store(tmp_path)
    clients = [RegistryClient(store.fetch) for _ in range(3)]
    for _ in range(2):
        assert set(await asyncio.gather(*(client.get(Shout("a")) for client in clients * 10))) == {"A"}
        assert counts(store) == (1, 2, 0)


async def test_a_caller_that_gives_up_does_not_spoil_the_build(tmp_path):
    store = new_store(tmp_path)
    impatient, patient = (asyncio.ensure_future(store.client.get(Shout("a"))) for _ in range(2))
    await asyncio.sleep(0.01)
    impatient.cancel()
    assert await patient == "A"


async def test_a_build_that_nobody_waits_for_is_cancelled_and_can_be_asked_for_again(tmp_path, monkeypatch):
    store, builds = new_store(tmp_path), asyncio.Queue()
    with monkeypatch.context() as patch:
        patch.setattr(Shout, "build", lambda *_: builds.put_nowait(asyncio.current_task()) or asyncio.sleep(600))
        caller = asyncio.ensure_future(store.client.get(Shout("a")))
        build = await builds.get()
        caller.cancel()
        await asyncio.wait([build], timeout=30)
    assert (build.cancelled(), await store.client.get(Shout("a"))) == (True, "A")


async def test_a_failed_build_is_not_stored(tmp_path):
    store = new_store(tmp_path)
    with pytest.raises(ValueError, match="nothing to shout"):
        await store.fetch(Shout(""))
    assert (counts(store), list(tmp_path.rglob("grammar-*"))) == ((0, 0, 0), [])


async def test_a_restart_reads_the_disk(tmp_path):
    await new_store(tmp_path).fetch(Shout("a"))
    restarted = new_store(tmp_path)
    assert (await restarted.fetch(Shout("a")), counts(restarted)) == (b"A", (0, 0, 1))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b""])
async def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    await new_store(tmp_path).fetch(Shout("word"))
    (entry,) = tmp_path.rglob("grammar-*")
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    restarted = new_store(tmp_path)
    assert (await restarted.fetch(Shout("word")), counts(restarted)) == (b"WORD", (1, 0, 0))
    assert entry.read_bytes() == intact


async def test_an_intact_entry_that_cannot_be_loaded_is_rebuilt(tmp_path):
    DiskCache(tmp_path / "registry", 4000).write(Shout("a").entry_key(), b"\xff")
    for expected in ((1, 0, 0), (0, 0, 1)):
        store = new_store(tmp_path)
        assert (await store.client.get(Shout("a")), counts(store)) == ("A", expected)


def test_any_change_of_the_source_or_of_a_library_changes_every_key(tmp_path, monkeypatch):
    def key():
        recipe.code_fingerprint.cache_clear()
        return Shout("a").entry_key()

    keys = [key()]
    with monkeypatch.context() as patch:
        copy = shutil.copytree(Path(recipe.__file__).parents[1], tmp_path / "copy", ignore=lambda *_: ["__pycache__"])
        patch.setattr(recipe, "__file__", str(copy / "registry/recipe.py"))
        assert key() == keys[0]
        with (copy / "guidance/schema/formats.py").open("a") as file:
            file.write("FORMATS['colour'] = '^#[0-9a-f]{6}$'\n")
        keys.append(key())
        patch.setattr(metadata, "version", lambda name, real=metadata.version: real(name) + "1" * (name == "regex"))
        keys.append(key())
    assert (len(set(keys)), key()) == (3, keys[0])


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, step, fail)
    DiskCache(tmp_path, 4000).write("a", b"data")
    assert list(tmp_path.iterdir()) == []


async def test_a_cache_that_cannot_be_written_costs_only_the_saving(tmp_path):
    (tmp_path / "file").touch()
    assert await new_store(tmp_path / "file").fetch(Shout("a")) == b"A"


def test_the_disk_drops_the_entries_used_longest_ago(tmp_path):
    disk = DiskCache(tmp_path, 4000)
    for age, key in enumerate("abc"):
        disk.write(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    disk.read("a")
    disk.write("d", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]
