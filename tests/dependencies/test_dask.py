"""What runtime/parallel.py and ozone/ assume of Dask's executor."""

from concurrent import futures
from uuid import uuid4

import pytest

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    options = {"processes": False, "n_workers": 1, "protocol": "tcp://", "host": "127.0.0.1"}
    with distributed.Client(dashboard_address="127.0.0.1:0", **options) as client:
        yield client


def test_futures_are_standard_and_propagate_exceptions(client):
    future = client.get_executor().submit(int, "text")
    assert futures.wait([future], timeout=60).done == {future}
    with pytest.raises(ValueError, match="text"):
        future.result()


def test_impure_tasks_are_not_deduplicated(client):
    executor = client.get_executor(pure=False)
    assert len({future.result() for future in [executor.submit(uuid4) for _ in range(2)]}) == 2
