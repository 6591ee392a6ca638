"""What ops/black_box/umbridge_client.py assumes of the UM-Bridge client, with mocked requests."""

import io
import json

import pytest

umbridge = pytest.importorskip("umbridge")
requests = pytest.importorskip("requests")


@pytest.fixture
def mock_server(monkeypatch):
    """Return a model, the replies that it will get by path, and the bodies that it has sent."""
    support = dict.fromkeys(["Evaluate", "Gradient", "ApplyJacobian"], True)
    replies = {
        "/Info": json.dumps({"protocolVersion": 1.0, "models": ["forward"]}),
        "/ModelInfo": json.dumps({"support": support}),
    }
    sent = []

    def send(session, request, **_):
        sent.append(json.loads(request.body or "{}"))
        response = requests.Response()
        response.raw = io.BytesIO(replies[request.path_url].encode())
        return response

    monkeypatch.setattr(requests.Session, "send", send)
    return umbridge.HTTPModel("http://localhost", "forward"), replies, sent


@pytest.mark.parametrize(
    ("method", "path"), [("gradient", "/Gradient"), ("apply_jacobian", "/ApplyJacobian")]
)
def test_derivatives_take_the_output_and_then_the_input(mock_server, method, path):
    model, replies, sent = mock_server
    replies[path] = '{"output": [null, NaN]}'
    null, nan = getattr(model, method)(2, 1, [[0.0]], [1.0], {"level": 3})
    assert (sent[-1]["outWrt"], sent[-1]["inWrt"], sent[-1]["config"]) == (2, 1, {"level": 3})
    assert null is None and nan != nan


def test_model_error_is_plain_exception_and_truncated_reply_is_os_error(mock_server):
    model, replies, _ = mock_server
    replies["/Evaluate"] = '{"error": {"type": "InvalidInput", "message": "diverged"}}'
    with pytest.raises(Exception, match="diverged") as error:
        model([[0.0]])
    assert error.type is Exception
    replies["/Evaluate"] = '{"output": [[1.'
    with pytest.raises(OSError):
        model([[0.0]])


def test_infinite_input_raises_os_error(mock_server):
    with pytest.raises(OSError, match="JSON"):
        mock_server[0]([[float("inf")]])
