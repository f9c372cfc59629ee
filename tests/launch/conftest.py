import sys

import pytest

from tests.launch.sandbox import Cloud


@pytest.fixture
def cloud(tmp_path):
    if sys.platform != "linux":
        pytest.skip("The workers' side needs Linux, as TPU hosts run.")
    cloud = Cloud(tmp_path)
    yield cloud
    cloud.close()
