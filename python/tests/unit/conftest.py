import pytest

from forkd import _leases
from mock_daemon import MockDaemon


def pytest_generate_tests(metafunc):
    """Against the mock, every test that takes `api` runs with both clients."""
    if "api" in metafunc.fixturenames:
        metafunc.parametrize("api", ["sync", "async"], indirect=True)


@pytest.fixture
def start_mock():
    started = []

    def start(tls=None):
        started.append(MockDaemon(tls))
        return started[-1]

    yield start
    _leases.release([each for holder in _leases._holder_of.values() for each in holder.lease_of])
    for mock in started:
        mock.stop()


@pytest.fixture
def daemon(start_mock, monkeypatch):
    """A mock that FORKD_URL names."""
    mock = start_mock()
    monkeypatch.setenv("FORKD_URL", mock.url)
    monkeypatch.setenv("FORKD_TOKEN", "from-the-variable")
    return mock
