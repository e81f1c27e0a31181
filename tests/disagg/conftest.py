import pytest

from tests.support.pair import Pair


@pytest.fixture
def pair():
    return Pair()
