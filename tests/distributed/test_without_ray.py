"""What needs no cluster."""

import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import counting

from canter._errors import UsageError
from canter.distributed import RayCollector, RayReplayBuffer, sync_normalizers
from canter.distributed._limiter import Limiter


def test_no_cluster_at_the_address(reserved, monkeypatch):
    _, address = reserved
    with pytest.raises(UsageError, match=rf"no Ray cluster at {address} \(connection refused"):
        RayCollector([counting], frames_per_batch=1, address=address)
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UsageError, match=f"no Ray cluster at {address}"):
        RayReplayBuffer(list)
    monkeypatch.setenv("RAY_ADDRESS", "local")  # with which Ray would start one
    with pytest.raises(UsageError, match="HOST:PORT"):
        RayReplayBuffer(list)
    assert not sys.modules["ray"].is_initialized()


def test_another_server_at_the_address(reserved):
    server, address = reserved

    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    server.listen()
    (thread := threading.Thread(target=answer, daemon=True)).start()
    with pytest.raises(UsageError, match="another kind of server"):
        RayCollector([counting], frames_per_batch=1, address=address)
    thread.join()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "local"}, "HOST:PORT"),
        ({"resources": {"num_gpus": 1}}, 'calls that resource "GPU"'),
        ({"resources": {"CPU": -1}}, "from 0 to 1, or whole"),
        ({"resources": {"CPU": 1.5}}, "from 0 to 1, or whole"),
        ({"resources": {"CPU": "2"}}, "must be a number"),
        ({"max_lag": 65}, "from 0 to 64"),
        ({"max_lag": 1, "sync": False}, "needs sync=True"),
        ({"start_timeout": 0}, "above 0"),
        ({"num_cpus": 1}, "unexpected keyword"),
    ],
)
def test_bad_options_are_refused_before_joining(reserved, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RayCollector([counting], frames_per_batch=1, **{"address": reserved[1], **options})


def test_an_env_with_no_normalizer_in_reach_is_refused():
    with pytest.raises(UsageError, match="no VecNorm in this process"):
        sync_normalizers(counting())


SIZES = st.integers(1, 300)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.floats(0.01, 50),
    st.integers(0, 100),
    SIZES,
    st.lists(st.tuples(st.sampled_from(["insert", "sample"]), SIZES), max_size=200),
)
def test_the_limiter_holds_its_band_and_never_stops_both_sides(ratio, tolerance, least, calls):
    limiter, inserted, sampled = Limiter(ratio, tolerance, least), 0, 0
    for side, size in calls:
        assert limiter.allows("insert") or limiter.allows("sample")
        if limiter.allows(side):
            inserted += size * (side == "insert")
            sampled += size * (side == "sample")
            limiter.inserted, limiter.sampled = inserted, sampled
        if inserted < least:
            assert not sampled
        else:
            earned = ratio * (inserted - least)
            assert -tolerance - 300 <= earned - sampled <= tolerance + ratio * 300 + 1e-6
