import pytest

from tilewright.runtime import resizing


@pytest.fixture
def launched(monkeypatch, afresh):
    """For each call in turn, the kernels that it launches."""
    kernels, launcher_of = [], resizing.launcher_of

    def recording(work):
        launcher, its_own = launcher_of(work), tuple(each.kernel for each in work.schedule.launches)
        return lambda *call: (kernels.append(its_own), launcher(*call))

    monkeypatch.setattr(resizing.DynamicCall, "replayed", lambda _: None)
    monkeypatch.setattr(resizing, "launcher_of", recording)
    return kernels
