from functools import cache

import pytest

from tests.families.plain import Trained


@pytest.fixture(scope="session")
def trained_models(tmp_path_factory):
    return cache(lambda family: Trained.of(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def trained(trained_models, family):
    return trained_models(family)
