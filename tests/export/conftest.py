import pytest

from export.libraries import Library, exported


@pytest.fixture(scope="session")
def prefix():
    """The folder of a library for the CPU."""
    return exported("cpu")


@pytest.fixture(scope="session")
def library(prefix):
    return Library(prefix)
