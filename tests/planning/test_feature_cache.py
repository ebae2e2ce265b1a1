"""Which packs' features a run keeps in memory."""

import math

import pytest

from dflash_jax.planning.feature_cache import FeatureDemand, plan_feature_cache, spare_bytes
from tests.numeric import spec_with
from tests.steps import plan_with

SIX_EPOCHS = FeatureDemand(6000, 1, 1000, hosts=1, on_disk=False, in_memory=True)
CASES = {  # kept, computed, live, reuse
    "all": ({}, 5000, (1000, 1000, 0, 1)),
    "all, by the clock": ({"steps": math.inf}, 5000, (1000, 1000, 0, 1)),
    "a window": ({}, 150, (150, 1000, 1 / 6, 6)),
    "two passes": ({"steps": 8000}, 100, (100, 2000, 1 / 4, 4)),
    "two hosts": ({"hosts": 2}, 100, (200, 500, 1 / 6, 6)),
    "too small a window": ({}, 20, (0, 6000, 1, 1)),
    "that, if asked for": ({"window": 20}, 5000, (20, 1000, 1 / 6, 6)),
    "a small window": ({}, 80, (80, 2000, 1 / 3, 3)),
    "half of whole epochs": ({"reuse": 1}, 500, (500, 3500, 0.5, 1)),
    "too few of those": ({"reuse": 1}, 240, (0, 6000, 1, 1)),
    "one epoch": ({"steps": 1000}, 500, (0, 1000, 1, 1)),
    "off": ({"in_memory": False}, 500, (0, 6000, 1, 1)),
    "on disk": ({"on_disk": True}, 500, (0, 1000, 0, 1)),
    "written": ({"is_decoded": True}, 5000, (1000, 0, 0, 1)),
    "written in turns": ({"is_decoded": True}, 150, (150, 0, 0, 6)),
}


@pytest.mark.parametrize(("changes", "capacity", "expected"), CASES.values(), ids=CASES)
def test_what_is_kept(changes, capacity, expected):
    assert plan_feature_cache(SIX_EPOCHS._replace(**changes), capacity) == pytest.approx(expected)


def test_kept_features_leave_a_wide_target_room_for_a_long_pack():
    plan, free = plan_with(spec=spec_with(hidden_size=8192), tokens=65536), 60 * 2**30
    spare = spare_bytes(plan, 2, free, 1, None)
    assert spare and free - spare > 2 * plan.tokens * (2 * plan.feature_width + 16 * 8192)
