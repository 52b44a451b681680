"""The arithmetic of each limit of one worker, with a fake probe."""

import os
import random

import pytest

from worker_killer._core.events import Sample
from worker_killer._core.log import log_event
from worker_killer._limiters.limits import Limits, create_pool_policy
from worker_killer._limiters.sampler import MemorySampler
from worker_killer._pool.pool_state import PoolState

from .fakes import MIB, FakeProbe, make_record, make_settings
from .helpers import get_events

pytestmark = pytest.mark.usefixtures("set_free_memory")


class LimitedWorker:
    """The limits of a worker whose baseline is 50 MiB."""

    def __init__(self, server_limit=None, **options):
        settings = make_settings(**{"jitter": 0, **options})
        self.probe, self.age = FakeProbe(os.getpid()), 0
        self.record = make_record(os.getpid(), policy=create_pool_policy(settings))
        self.sampler = MemorySampler(self.record, self.probe, PoolState)
        self.limits = Limits(settings, self.sampler, "requests", log_event, server_limit)

    def check_samples(self, *mebibytes, requests=0):
        """Return the RecycleReason, or None, for each RSS in `mebibytes`, sampled a second apart."""
        reasons = []
        for size in mebibytes:
            self.age += 1
            self.probe.size = size * MIB
            self.sampler.measure()
            sample = Sample(requests, self.age, self.probe.size)
            count_reason = self.limits.check_count(sample)
            reasons.append(self.limits.check_timed(sample) or count_reason)
        return reasons

    def get_causes(self, *mebibytes, requests=0):
        return [reason and reason.cause for reason in self.check_samples(*mebibytes, requests=requests)]


def test_max_memory_needs_three_consecutive_samples():
    causes = LimitedWorker(max_memory="100MiB").get_causes(101, 101, 100, 101, 101, 99, 101, 101, 101)
    assert causes == [None] * 8 + ["max_memory"]


def test_one_sample_is_enough_in_a_nearly_full_container(set_free_memory):
    set_free_memory(10)
    assert LimitedWorker(max_memory="100MiB").get_causes(100, 101) == [None, "max_memory"]


@pytest.mark.parametrize(("freed", "cause"), [(40, None), (30, "max_memory")])
def test_trim_prevents_a_recycle_only_if_it_ends_well_under_the_limit(freed, cause):
    worker = LimitedWorker(max_memory="100MiB")
    worker.probe.trimmable = freed * MIB
    assert worker.get_causes(120, 120, 120)[-1] == cause


def test_heap_is_not_trimmed_twice_within_the_interval():
    worker = LimitedWorker(max_memory="100MiB")
    for cause in (None, "max_memory"):
        worker.probe.trimmable = 60 * MIB
        assert worker.get_causes(120, 120, 120)[-1] == cause
    assert worker.probe.trim_count == 1


@pytest.mark.parametrize(("configured", "effective"), [(400, 200), (70, 62.5), (55, 55), (40, 62.5)])
def test_jitter_never_lowers_the_limit_to_the_baseline(monkeypatch, caplog, configured, effective):
    monkeypatch.setattr(random.SystemRandom, "random", lambda self: 1.0)
    assert LimitedWorker(max_memory=f"{configured}MiB", jitter=0.5).limits.memory.limit == effective * MIB
    assert get_events(caplog) == (["max_memory_too_low"] if configured == 40 else [])


def test_jitter_only_lowers_a_count():
    counts = {LimitedWorker(max_requests=1000, jitter=0.1).limits.count.limit for _ in range(50)}
    assert len(counts) > 5
    assert 900 <= min(counts) <= max(counts) <= 1000


def test_lower_of_max_requests_and_the_servers_limit_is_reached_exactly():
    worker = LimitedWorker(server_limit=7, max_requests=9)
    assert [worker.get_causes(50, requests=count)[0] for count in (6, 7)] == [None, "max_requests"]


def test_max_age_is_reached_exactly():
    assert LimitedWorker(max_age="3s").get_causes(50, 50, 50) == [None, None, "max_age"]


@pytest.mark.parametrize("limit", ["40MiB", "50%"])
def test_growth_counts_from_the_end_of_the_warmup(limit):
    worker = LimitedWorker(max_growth=limit)
    assert not any(worker.get_causes(300, 300, 300, requests=99))
    assert worker.get_causes(80, 120, 120, 120, 121, 121, 121, requests=100) == [None] * 6 + ["max_growth"]


def test_growth_includes_shared_pages_that_become_private():
    worker = LimitedWorker(max_growth="20MiB")
    worker.probe.shared = 30 * MIB
    assert not any(worker.get_causes(50, 50, 50, 50, requests=100))
    worker.probe.shared = 0
    assert worker.get_causes(50, 50, 50, requests=100)[-1] == "max_growth"


@pytest.mark.parametrize(("sizes", "expected"), [((110, 110, 110), True), ((110, 120, 130), False)])
def test_recycle_is_early_if_a_new_worker_has_plateaued(sizes, expected):
    assert LimitedWorker(max_memory="100MiB").check_samples(*sizes)[-1].is_early_recycle is expected


def test_limiter_that_raises_does_not_skip_the_next():
    (reason,) = LimitedWorker(limiters=[lambda sample: 1 / 0, lambda sample: "too\nold"]).check_samples(50)
    assert (reason.cause, reason.detail) == ("limiter", "too\\nold")


def test_default_limit_is_described_with_the_containers_size():
    description = str(LimitedWorker().limits)
    assert all(part in description for part in ("pool_memory=850.0MiB", "1000.0MiB", "the test"))


@pytest.mark.parametrize(("cause", "limit"), [("max_memory", "100MiB"), ("max_growth", "50MiB")])
def test_swapped_pages_count_towards_a_workers_limits(cause, limit):
    worker = LimitedWorker(**{cause: limit})
    assert not any(worker.get_causes(50, 50, 50, requests=100))
    worker.probe.swap = 200 * MIB
    assert worker.get_causes(50, 50, 50, requests=100)[-1] == cause


def test_swapped_pages_count_in_the_measurements_for_the_pool_limit():
    worker = LimitedWorker(pool_memory="200MiB")
    worker.probe.swap = 200 * MIB
    worker.check_samples(50)
    assert (worker.record.pss, worker.record.reclaimable) == (250 * MIB, 200 * MIB)


@pytest.mark.parametrize(
    ("cause", "freed", "expected"),
    [("pool_memory", 10, "pool_memory"), ("pool_memory", 50, None), ("command", 50, "command")],
)
def test_trim_can_satisfy_only_the_coordinators_recycle_request(cause, freed, expected):
    worker = LimitedWorker(pool_memory="200MiB")
    worker.probe.size, worker.probe.trimmable = 150 * MIB, freed * MIB
    reason = worker.limits.check_request(f"{cause}: detail", Sample(0, 100, 150 * MIB))
    assert (reason and reason.cause) == expected


def test_memory_of_a_diagnosis_does_not_count_towards_max_memory():
    worker = LimitedWorker(max_memory="100MiB")
    worker.record.diagnosis_size = 5 * MIB
    assert worker.get_causes(104, 104, 104, 106, 106, 106) == [None] * 5 + ["max_memory"]
