import pytest
from small_tiles import small_tiles  # noqa: F401, a fixture

from tilewright.blas import dispatch


@pytest.fixture
def launched(monkeypatch):
    """For each call in turn, the kernels that it launches."""
    kernels, launch = [], dispatch._launch

    def record(target, work, *rest):
        kernels.append(tuple(each.kernel for each in work.routine.schedule.launches))
        launch(target, work, *rest)

    monkeypatch.setattr(dispatch, "_launch", record)
    return kernels
