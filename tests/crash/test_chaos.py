import sys

import pytest
from crash.chaos import campaign, is_clean
from support.marks import slow


@slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs kill -9")
def test_a_short_campaign_of_real_kills():
    totals = campaign(kills=15)
    assert totals["kills"] == 15
    assert is_clean(totals), totals
