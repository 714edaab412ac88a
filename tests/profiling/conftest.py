import pytest

from zoo.ops.cpu import bandwidth
from zoo.profiling import ceiling


@pytest.fixture(autouse=True)
def small_ceiling(monkeypatch):
    monkeypatch.setattr(bandwidth, "SIZE", 1 << 20)
    monkeypatch.setattr(ceiling, "MATRIX_SIZES", {"cpu": 128})
    monkeypatch.setattr(ceiling, "SECONDS_A_TRIAL", 0.005)
    yield
    ceiling._product_rate.cache_clear()
    ceiling._read_rate.cache_clear()
