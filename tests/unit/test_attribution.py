"""Naming the memory that belongs to no worker."""

import pytest

from worker_killer._coordinator.attribution import ConsumerTracker
from worker_killer._coordinator.memory_accounting import MemoryAccounting
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.store import MemoryStore

from .fakes import MIB, NOW, FakeProbe, make_memory, make_record
from .helpers import find_logs

MASTER_PID, HELPER_PID, ORPHAN_PID = 1, 3, 4


def run_pool(get_growth, seconds=40):
    """Return the state of a pool of one, whose parts have grown by `get_growth(second)`, in MiB by kind."""
    tracker, state = ConsumerTracker(MASTER_PID), PoolState(size=1, orphans={str(ORPHAN_PID): [1, 2]})
    for second in range(seconds):
        growth = {kind: mebibytes * MIB for kind, mebibytes in get_growth(second).items()}
        kinds = {MASTER_PID: "master", HELPER_PID: "helper", ORPHAN_PID: "orphan"}
        probes = {pid: FakeProbe(pid, 20 * MIB + growth.get(kind, 0)) for pid, kind in kinds.items()}
        unlinked_size = growth.get("worker", 0)
        record = make_record(2, updated_at=NOW + second, pss=50 * MIB + unlinked_size, unlinked_size=unlinked_size)
        state.total_pss = record.pss + sum(probe.size for probe in probes.values())
        usage = make_memory(free=890 - sum(growth.values()) / MIB)
        usage = usage._replace(tmpfs_size=growth.get("tmpfs", 0) + unlinked_size, kernel_size=growth.get("kernel", 0))
        tracker.update(NOW + second, state, [record], probes, usage)
    return state


@pytest.mark.parametrize("kind", ["master", "helper", "orphan", "tmpfs", "kernel", "other"])
def test_growing_consumer_is_identified_and_logged_once(kind, caplog):
    state, store = run_pool(lambda second: {kind: 10 * second, "worker": 5 * second}), MemoryStore(0)
    (consumer,) = [consumer for consumer in state.consumers if consumer.growth]
    assert (consumer.kind, consumer.growth) == (kind, 210 * MIB)
    for _ in range(2):
        MemoryAccounting(MASTER_PID).log_outside_growth(store, state, make_memory())
    assert len(find_logs(caplog, "growth_outside_workers")) == 1


@pytest.mark.parametrize(
    "get_growth",
    [
        pytest.param(lambda second: {"tmpfs": 300}, id="static files"),
        pytest.param(lambda second: {"helper": 30 * min(second, 8)}, id="start-up"),
        pytest.param(lambda second: {"other": 300 * (second > 35)}, id="burst that the records lack"),
    ],
)
def test_size_is_reported_but_is_not_growth(get_growth):
    consumers = run_pool(get_growth).consumers
    assert consumers[0].size >= 260 * MIB
    assert not any(consumer.growth for consumer in consumers)
