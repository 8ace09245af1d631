import os

import pytest

IS_LONG = bool(os.environ.get("SAAGE_LONG_TESTS"))
slow = pytest.mark.skipif(not IS_LONG, reason="slow; set SAAGE_LONG_TESTS=1")
