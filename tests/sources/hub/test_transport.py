"""Faults on the wire. A short or wrong reply never becomes weights."""

import pytest

from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_model
from tests.support.hub import BAD_REPLIES

NAME = "model.embed_tokens.weight"
WRONG = [fault for fault in BAD_REPLIES if fault != "garbled"]


@pytest.fixture
def tensor(hub):
    tensor = open_model(Location(repository=hub.name), stream=True).tensors[NAME]
    hub.sent.clear()
    return tensor


@pytest.mark.parametrize("fault", [*WRONG, 403, 429, 500, 503])
def test_a_fault_is_retried(hub, tensor, fault):
    hub.faults = [fault] * 2
    assert tensor.numpy().tobytes() == hub.weights[NAME].tobytes()
    assert not hub.faults


def test_a_dropped_listing_is_asked_for_again(hub):
    hub.hang_ups = 3
    assert open_model(Location(repository=hub.name)).tensors.keys() == hub.weights.keys()


def test_dropped_connections_resume_where_they_broke(hub, tensor):
    hub.faults = ["dropped"] * 10
    assert tensor.numpy().tobytes() == hub.weights[NAME].tobytes()
    assert hub.bytes_sent == tensor.nbytes


@pytest.mark.parametrize("fault", [*WRONG, 503])
def test_a_lasting_fault_is_an_error(hub, tensor, fault):
    hub.faults = [fault] * 100
    with pytest.raises(ConvlibError, match=r"model-00001-of-00004.safetensors of acme/tiny could not be fetched"):
        tensor.numpy()


def test_storage_that_binds_a_url_to_its_range_costs_one_request_to_the_hub_for_each_shard(hub):
    hub.build(stream=True)
    assert hub.matches()
    asked = [request for request in hub.requests if request.path.endswith(".safetensors")]
    on_hub = [request for request in asked if not request.on_storage]
    assert [(request.method, request.range) for request in on_hub] == [("HEAD", None)] * 4
    assert len(asked) > 50


def test_an_expired_signature_is_renewed_once_for_all_connections(hub, tensor):
    hub.requests.clear()
    hub.signature += 1
    assert tensor.numpy().tobytes() == hub.weights[NAME].tobytes()
    assert sum(not request.on_storage for request in hub.requests) == 1


def test_the_blocks_of_one_read_are_fetched_side_by_side(hub, tensor):
    waiting = set()
    # No reply ends until several have begun.
    hub.hold = lambda name, start: waiting.add(start) or len(waiting) < 4
    assert tensor.numpy().tobytes() == hub.weights[NAME].tobytes()


def test_a_streamed_build_through_every_fault_equals_the_local_one(hub, tensor):
    hub.faults = [each for fault in [*WRONG, "dropped", 429, 502] * 2 for each in (fault, None, None)]
    hub.build(stream=True)
    assert not hub.faults
    assert hub.matches()


def test_a_failed_build_publishes_nothing_and_the_next_one_succeeds(hub, stream, tensor):
    hub.faults = [None] * 2 + [503] * 10_000
    with pytest.raises(ConvlibError, match=r"could not be fetched: 127\.0\.0\.1 answers 503"):
        hub.build(stream=stream)
    assert not list(hub.output.glob("*.safetensors"))
    hub.faults = []
    hub.build(stream=stream)
    assert hub.matches()
