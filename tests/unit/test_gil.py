"""The switch interval of a leaking worker whose threads compete for the GIL."""

import sys

from worker_killer._core.gil import SwitchIntervalBooster


def test_interval_is_short_from_a_late_urgent_sample_until_the_urgency_has_passed():
    booster, original_interval, are_short = SwitchIntervalBooster(), sys.getswitchinterval(), []
    for now, is_urgent in ((0, True), (1, True), (4, False), (7, True), (8, False), (13, False)):
        booster.update(now, is_urgent=is_urgent)
        are_short.append(sys.getswitchinterval() < original_interval / 2)
    assert are_short == [False, False, False, True, True, False]
