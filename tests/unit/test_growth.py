"""The estimate of a size's growth rate."""

import pytest

from worker_killer._core.growth import GrowthEstimator

from .fakes import MIB


@pytest.mark.parametrize(("sizes", "rate"), [((0, 10, 20, 30), 10), ((0, 0, 500, 500), 0), ((30, 20, 10, 0), 0)])
def test_only_steady_growth_has_a_rate(sizes, rate):
    growth = GrowthEstimator()
    for second, size in enumerate(sizes):
        growth.add_sample(second, size)
    assert growth.median_rate == rate


def test_growth_per_hour_excludes_the_warmup():
    estimator = GrowthEstimator()
    rates = [estimator.update_hourly_rate(age, min(age, 60) * MIB + age * 1000) for age in range(3600)]
    assert rates[:5] == [None] * 5
    assert rates[150] == rates[-1] == 3600 * 1000


def test_growth_per_hour_never_reverts_to_none():
    estimator = GrowthEstimator()
    rates = [estimator.update_hourly_rate(tenths / 10, tenths * MIB) for tenths in range(600)]
    assert [rate is None for rate in rates] == sorted((rate is None for rate in rates), reverse=True)
    assert rates[-1] == pytest.approx(36_000 * MIB)
