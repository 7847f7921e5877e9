from contextlib import closing

import pytest

from support.runners import Both, Native


@pytest.fixture
def native(stand_in):
    with closing(Native(stand_in)) as runner:
        yield runner


@pytest.fixture
def both(native):
    return Both(native)
