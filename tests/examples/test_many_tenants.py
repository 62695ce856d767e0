import re

import pytest

from examples.many_tenants import main as example

pytestmark = pytest.mark.trio_only


async def test_tenants_share_their_base_and_take_turns_under_the_limit(capsys):
    await example.main(tenants=20, requests=200)
    out = capsys.readouterr().out
    assert int(re.search(r"(\d+) wakings", out)[1]) >= 20
    awake, size = re.search(r"(\d+) models are awake, in (\S+) MB", out).groups()
    assert int(awake) >= 12 and float(size) <= example.WEIGHT_LIMIT / 1e6
