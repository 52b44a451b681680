"""The limit that `worker-killer check` suggests, for two workers of 100 MiB in a container of 1000 MiB."""

import pytest

from worker_killer._cli.check import suggest_limit

from .fakes import MIB, make_memory, make_record


@pytest.mark.parametrize(
    ("growth_per_hour", "free", "expected"),
    [
        pytest.param(10, 700, 220, id="12 hours of growth"),
        pytest.param(100, 700, 350, id="what fits beside a replacement"),
        pytest.param(100, 100, None, id="nothing fits"),
        pytest.param(0, 700, None, id="no leak"),
    ],
)
def test_suggested_limit(growth_per_hour, free, expected):
    records = [make_record(pid, rss=100 * MIB) for pid in (1, 2)]
    limit = suggest_limit(records, growth_per_hour * MIB, make_memory(free))
    assert (limit and limit // MIB) == pytest.approx(expected, abs=1)
