import pytest

from tilewright.blas import planning


@pytest.fixture
def launched(monkeypatch, afresh):
    """For each call in turn, the kernels that it launches."""
    kernels, launcher_of = [], planning.launcher_of

    def recording(work):
        launcher, its_own = launcher_of(work), tuple(each.kernel for each in work.schedule.launches)
        return lambda *call: (kernels.append(its_own), launcher(*call))

    monkeypatch.setattr(planning, "launcher_of", recording)
    return kernels
