import asyncio
import os
from dataclasses import dataclass

import pytest

from endstop.registry.client import RegistryClient
from endstop.registry.disk import DiskCache
from endstop.registry.recipe import Recipe
from endstop.registry.store import RegistryStore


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
    store = RegistryStore(tmp_path)
    clients = [RegistryClient(store.fetch) for _ in range(3)]
    for _ in range(2):
        assert set(await asyncio.gather(*(client.get(Shout("a")) for client in clients * 10))) == {"A"}
        assert counts(store) == (1, 2, 0)


async def test_a_caller_that_gives_up_does_not_spoil_the_build(tmp_path):
    store = RegistryStore(tmp_path)
    impatient, patient = (asyncio.ensure_future(store.client.get(Shout("a"))) for _ in range(2))
    await asyncio.sleep(0.01)
    impatient.cancel()
    assert await patient == "A"


async def test_a_failed_build_is_not_stored(tmp_path):
    store = RegistryStore(tmp_path)
    with pytest.raises(ValueError, match="nothing to shout"):
        await store.fetch(Shout(""))
    assert (counts(store), list(tmp_path.rglob("grammar-*"))) == ((0, 0, 0), [])


async def test_a_restart_reads_the_disk(tmp_path):
    await RegistryStore(tmp_path).fetch(Shout("a"))
    restarted = RegistryStore(tmp_path)
    assert (await restarted.fetch(Shout("a")), counts(restarted)) == (b"A", (0, 0, 1))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b""])
async def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    await RegistryStore(tmp_path).fetch(Shout("word"))
    (entry,) = tmp_path.rglob("grammar-*")
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    restarted = RegistryStore(tmp_path)
    assert (await restarted.fetch(Shout("word")), counts(restarted)) == (b"WORD", (1, 0, 0))
    assert entry.read_bytes() == intact


async def test_a_cache_that_cannot_be_written_costs_only_the_saving(tmp_path):
    (tmp_path / "file").touch()
    assert await RegistryStore(tmp_path / "file").fetch(Shout("a")) == b"A"


def test_the_disk_drops_the_entries_used_longest_ago(tmp_path):
    disk = DiskCache(tmp_path, 4000)
    for age, key in enumerate("abc"):
        disk.write(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    disk.read("a")
    disk.write("d", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]
