from functools import cache

import pytest
from seeing_models import save_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A family's name gives its folder."""
    return cache(lambda name: save_seeing(tmp_path_factory.mktemp("seeing"), name))
