import pytest

from tests.upgrade.live.release import OLD_PYTHON


@pytest.fixture(autouse=True)
def _installed():
    assert OLD_PYTHON.exists(), "the last release is not installed: run .ci/install-release"
