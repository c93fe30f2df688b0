"""Request fields, retries and error translation of both transports."""

import io
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import numpy as np
import pytest
from botocore.stub import ANY, Stubber

from inference_kit import Client, errors
from inference_kit.client import runtime
from inference_kit.codecs import npy
from tests.aws_account import REGION, create_fake_account, run_moto_server, set_dummy_environment


@pytest.fixture
def unused_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def stubbed(monkeypatch, unused_url):
    """A session whose runtime client is stubbed, and the stubber."""
    set_dummy_environment(monkeypatch, unused_url)
    runtime = boto3.Session().client("sagemaker-runtime")

    class Session:
        def client(self, service, **options):
            return runtime if service == "sagemaker-runtime" else boto3.Session().client(service)

    with Stubber(runtime) as stub:
        yield Session(), stub
        stub.assert_no_pending_responses()


def test_model_and_target_model_set_different_fields(stubbed):
    session, stub = stubbed
    expected = {
        "EndpointName": "shop",
        "Body": npy.write_array(np.ones(2)),
        "ContentType": "application/x-npy",
        "Accept": ANY,
        "CustomAttributes": "tfs-model-name=m,tfs-model-version=0,tfs-outputs=a+b",
        "TargetModel": "eu.tar.gz",
    }
    stub.add_response("invoke_endpoint", {"Body": io.BytesIO(b'{"outputs": [7]}')}, expected)
    client = Client("shop", session=session, model="m", version=0, target_model="us.tar.gz")
    assert client.predict(np.ones(2), target_model="eu.tar.gz", outputs=["a", "b"]) == [7]
    for routing in ({"model": "eu.tar.gz"}, {"model": "a,tfs-method=b"}, {"signature": "a\r\nb"}):
        with pytest.raises(errors.UsageError):
            client.predict([1], **routing)


@pytest.mark.parametrize(
    ("status", "original", "error_class", "message"),
    [
        (400, '{"error": "Too wide."}', errors.BadRequest, "Too wide."),
        (500, '{"error": "From 2.16."}', errors.InternalError, "From 2.16."),
        (415, '{"title": "415", "description": "No."}', errors.UnsupportedMediaType, "No."),
        (502, "<html>Bad Gateway</html>", errors.InternalError, "<html>Bad Gateway</html>"),
        (0, "", errors.InternalError, "Your invocation timed out."),
    ],
)
def test_model_errors(stubbed, status, original, error_class, message):
    session, stub = stubbed
    fields = {"OriginalStatusCode": status, "OriginalMessage": original}
    stub.add_client_error(
        "invoke_endpoint", "ModelError", "Your invocation timed out.", 424, modeled_fields=fields
    )
    with pytest.raises(error_class) as error_info:
        Client("shop", session=session).predict([1])
    assert str(error_info.value) == message


def test_oversized_body_is_rejected_locally_only_above_documented_limit(stubbed):
    session, stub = stubbed
    with pytest.raises(errors.TooLarge, match=r"serverless.*float16"):
        Client("shop", session=session, serverless=True).predict(np.zeros(5 << 20, np.uint8))
    client = Client("shop", session=session)
    with pytest.raises(errors.TooLarge, match="async endpoint"):
        client.predict(np.zeros(26 << 20, np.uint8))
    stub.add_response("invoke_endpoint", {"Body": io.BytesIO(b"[]")})
    assert client.predict(np.zeros(7 << 20, np.uint8)) == []
    stub.add_client_error("invoke_endpoint", "413", "", 413)
    with pytest.raises(errors.TooLarge, match=r"SageMaker rejected.*fewer rows"):
        client.predict(np.zeros(7 << 20, np.uint8))
    stub.add_client_error("invoke_endpoint", "ValidationError", "Request 1 has oversized body.")
    with pytest.raises(errors.TooLarge, match=r"oversized.*fewer rows"):
        client.predict(np.zeros(3 << 20, np.uint8))
    stub.add_client_error("invoke_endpoint", "ValidationError", "Endpoint shop not found.", 400)
    with pytest.raises(errors.UsageError, match="not found"):
        client.predict(np.zeros(7 << 20, np.uint8))


def test_async_endpoint(stubbed, monkeypatch):
    session, stub = stubbed
    with run_moto_server() as url:
        aws = create_fake_account(monkeypatch, url)
        s3 = aws.client("s3")
        s3.create_bucket(Bucket="queue", CreateBucketConfiguration={"LocationConstraint": REGION})
        s3.put_object(Bucket="queue", Key="1.out", Body=npy.write_array(np.arange(2)))
        s3.put_object(Bucket="queue", Key="2.err", Body=b'{"error": "Too wide."}')
        for n in "123":
            locations = {
                "OutputLocation": f"s3://queue/{n}.out",
                "FailureLocation": f"s3://queue/{n}.err",
            }
            stub.add_response("invoke_endpoint_async", locations)
        client = Client("shop", session=session, async_input="s3://queue/in", timeout=0.3)
        assert client.predict([1]).tolist() == [0, 1]
        with pytest.raises(errors.KitError, match="Too wide"):
            client.predict([1])
        assert aws.list_resources()["objects"] == ["s3://queue/1.out", "s3://queue/2.err"]
        with pytest.raises(errors.DeadlineExceeded, match=r"s3://queue/3\.out"):
            client.predict([1])
        queued_key = aws.list_resources()["objects"][-1].removeprefix("s3://queue/")
        assert npy.read_array(
            s3.get_object(Bucket="queue", Key=queued_key)["Body"].read()
        ).tolist() == [1]


@contextmanager
def run_server(*behaviors):
    """Run a server that handles each request with the next of `behaviors`."""
    requests, stop_event, closed = [], threading.Event(), threading.Semaphore(0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            behavior = behaviors[min(len(requests), len(behaviors) - 1)]
            requests.append((self.path, self.headers))
            self.close_connection = behavior in ("disconnect", "respond and close")
            if behavior == "stall":
                stop_event.wait()
            elif behavior != "disconnect":
                status, error_code = behavior if isinstance(behavior, tuple) else (200, "")
                head = f"HTTP/1.1 {status} X\r\nx-amzn-ErrorType: {error_code}\r\nContent-Length: 2"
                self.wfile.write(f"{head}\r\n\r\n{{}}".encode())

    class Server(ThreadingHTTPServer):
        def shutdown_request(self, request):
            super().shutdown_request(request)
            closed.release()

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests, closed
        finally:
            stop_event.set()
            server.shutdown()


@pytest.fixture(params=["by URL", "by name"])
def make_client(request, monkeypatch):
    def create_client(url, **options):
        set_dummy_environment(monkeypatch, url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
        return Client(url if request.param == "by URL" else "shop", **options)

    return create_client


@pytest.mark.parametrize(
    ("behavior", "error_class"),
    [
        ("stall", errors.DeadlineExceeded),
        ("disconnect", errors.Unavailable),
        ((500, "InternalFailure"), errors.InternalError),
        ((503, "ServiceUnavailable"), errors.Unavailable),
    ],
)
def test_request_is_not_retried_if_it_may_have_run(make_client, behavior, error_class):
    with run_server("respond", behavior) as (url, requests, _):
        client = make_client(url, timeout=2 if behavior == "stall" else 60)
        client.predict([1])
        with pytest.raises(error_class):
            client.predict([1])
        assert len(requests) == 2


def test_request_is_retried_if_it_cannot_have_run(monkeypatch):
    monkeypatch.setattr(runtime, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    not_run = [(400, "ThrottlingException"), (429, "ModelNotReadyException")]
    with run_server(*not_run, "respond", not_run[0]) as (url, requests, _):
        set_dummy_environment(monkeypatch, url)
        assert Client("shop").predict([1]) == {} and len(requests) == 3
        with pytest.raises(errors.Unavailable, match="Throttling"):
            Client("shop").predict([1])
        assert len(requests) == 7


def test_variant_component_and_inference_id(make_client):
    with run_server("respond") as (url, requests, _):
        client = make_client(url, variant="blue", inference_component="ranker")
        client.predict([1], inference_id=0, variant="green")
    names = ("Target-Variant", "Inference-Component", "Inference-Id")
    assert [requests[0][1][f"X-Amzn-SageMaker-{name}"] for name in names] == [
        "green",
        "ranker",
        "0",
    ]


def test_url_paths_and_reconnection():
    with run_server("respond and close") as (url, requests, closed):
        client = Client(url)
        for routing in ({}, {}, {"target_model": "a"}):
            client.predict([1], **routing)
            closed.acquire()
        Client(f"{url}/prod/predict?k=1").predict([1])
    paths = ["/invocations", "/invocations", "/endpoints/local/invocations", "/prod/predict?k=1"]
    assert [path for path, _ in requests] == paths


def test_async_call_does_not_require_list_bucket(stubbed):
    session, stub = stubbed
    s3 = boto3.Session().client("s3")
    runtime_client = session.client("sagemaker-runtime")
    session.client = lambda service, **options: s3 if service == "s3" else runtime_client
    client = Client("shop", session=session, async_input="s3://queue/in")
    with Stubber(s3) as bucket:
        for denied_action in ("s3:ListBucket", "s3:GetObject"):
            stub.add_response("invoke_endpoint_async", {"OutputLocation": "s3://queue/1.out"})
            bucket.add_response("put_object", {})
            bucket.add_client_error(
                "get_object", "AccessDenied", f"not allowed: {denied_action}", 403
            )
            if denied_action == "s3:ListBucket":
                bucket.add_response("get_object", {"Body": io.BytesIO(b"[7]")})
                bucket.add_response("delete_object", {})
        assert client.predict([1]) == [7]
        with pytest.raises(errors.UsageError, match="s3:GetObject"):
            client.predict([1])


def test_invalid_endpoint_is_rejected(unused_url):
    with pytest.raises(errors.Unavailable, match="Is it running"):
        Client(unused_url).predict([1])
    for address in ("localhost:8080", "s3://bucket", "http://host:port", "my_endpoint"):
        with pytest.raises(errors.UsageError):
            Client(address)
