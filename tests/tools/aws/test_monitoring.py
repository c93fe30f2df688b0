"""`list`, `status` and `logs`."""

from datetime import UTC, datetime, timedelta

from botocore.stub import Stubber

from inference_kit.tools.aws import logs
from inference_kit.tools.aws.client import AwsClient
from tests.tools.aws.inspection import SHOP_FLAGS, create_unmanaged_endpoint, describe_live

GROUP = "/aws/sagemaker/Endpoints/shop"


def test_status(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    first = describe_live(aws)[1]["ModelName"]
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--autoscale", "2:4")
    _, variant, container = describe_live(aws)
    dimensions = [
        {"Name": "EndpointName", "Value": "shop"},
        {"Name": "VariantName", "Value": "AllTraffic"},
    ]
    points = [
        ("Invocations", 1000, 5),
        ("Invocations", 500, 50),
        ("Invocations", 7, 200),
        ("Invocation4XXErrors", 3, 5),
        ("Invocation5XXErrors", 1, 5),
        ("ModelLatency", 12_500, 5),
    ]
    now = datetime.now(UTC)
    data = [
        {"MetricName": name, "Value": value, "Timestamp": now - timedelta(minutes=age)}
        | {"Dimensions": dimensions}
        for name, value, age in points
    ]
    aws.client("cloudwatch").put_metric_data(Namespace="AWS/SageMaker", MetricData=data)

    exit_code, output = run_cli("status", "shop")
    assert exit_code == 0, output
    for expected in (
        "shop is InService in eu-west-1",
        f"current   {variant['ModelName']}\n            {container['ModelDataUrl']}",
        f"previous  {first}",
        "2 x ml.m5.large",
        "scaling   2 to 4",
        "1,500 requests in the last 60 minutes",
        "mean 12.5 ms",
        "3 4xx, 1 5xx",
    ):
        assert expected in output, output
    assert "1,000 requests" in run_cli("status", "shop", "--minutes", 10)[1]
    assert "There is no endpoint other" in run_cli("status", "other")[1]


def test_logs(aws, run_cli):
    assert "shop has no log in eu-west-1" in run_cli("logs", "shop")[1]
    aws.write_log(GROUP, "v/i-1", *[f"line {number}" for number in range(150)])
    aws.write_log(GROUP, "v/i-2", "a \x1b[2Jcaller's text\nv/i-1 forged")
    lines = run_cli("logs", "shop")[1].splitlines()
    assert len(lines) == 101 and lines[0].endswith("Z v/i-1 line 51")
    assert lines[-2].endswith("v/i-2 a ?[2Jcaller's text") and lines[-1] == "  v/i-1 forged"
    assert len(run_cli("logs", "shop", "--minutes", 5)[1].splitlines()) == 152


def test_follow_prints_each_line_once(aws, run_cli, monkeypatch):
    aws.write_log(GROUP, "v/i-1", "same", "same")
    pending_lines = ["second", "third"]

    def sleep_intervals(self, interval_count=1):
        if not pending_lines:
            raise KeyboardInterrupt
        aws.write_log(GROUP, f"v/i-{pending_lines[0]}", pending_lines.pop(0))

    monkeypatch.setattr("inference_kit.tools.aws.client.AwsClient.sleep_intervals", sleep_intervals)
    exit_code, output = run_cli("logs", "shop", "--follow")
    assert exit_code == 130
    assert [line.split()[-1] for line in output.splitlines()] == ["same", "same", "second", "third"]


def test_health_checks_are_hidden_and_filter_is_applied(aws, run_cli, monkeypatch):
    def read_log(*flags):
        return [
            line.split(maxsplit=2)[2] for line in run_cli("logs", "shop", *flags)[1].splitlines()
        ]

    monkeypatch.setattr(logs, "_PAGE_SIZE", 50)
    ping = '169.254.178.2 - - [07/Jan/2027:02:00:00 +0000] "GET /ping HTTP/1.1" 200 0 "-" "AHC/2.0"'
    visible = ["Traceback", ping.replace(" 200 ", " 502 "), f"request failed: {ping}"]
    aws.write_log(GROUP, "v/i-1", *visible, *[ping] * 120)
    assert read_log() == read_log("--minutes", 5) == visible
    assert read_log("--health-checks") == [ping] * 100
    for flags in [(), ("--minutes", 5)]:
        assert read_log("--filter", "Traceback", *flags) == ["Traceback"]


def test_empty_page_does_not_end_the_log(aws):
    messages = []
    client, query = AwsClient(messages.append), logs.get_endpoint_log("shop")
    streams = {"logStreams": [{"logStreamName": "v/i-1", "creationTime": 1}]}
    pages = [([], "b/2"), ([{"timestamp": 1, "message": "ImportError"}], "b/1"), ([], "b/1")]
    with Stubber(client.get_service_client("logs")) as stub:
        for _ in range(2):
            stub.add_response("describe_log_streams", streams)
            for events, token in pages:
                stub.add_response("get_log_events", {"events": events, "nextBackwardToken": token})
        assert [line.text for line in logs.tail_log(client, query, 100, False)] == ["ImportError"]
        logs.report_log_tail(client, query)
        stub.assert_no_pending_responses()
    assert messages[-1] == "  ImportError"


def test_list_shows_only_managed_endpoints(aws, run_cli, make_archive):
    assert run_cli("list") == (0, "inference-kit manages no endpoint in eu-west-1.\n")
    for name in ("adopted", "unmanaged"):
        create_unmanaged_endpoint(aws, name)
    run_cli("deploy", make_archive(), "--name", "adopted", "--take-over")
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    rows = [line.split() for line in run_cli("list")[1].splitlines()]
    assert rows[0] == ["NAME", "STATUS", "MODIFIED", "RELEASE"]
    assert [(row[0], row[1], row[3]) for row in rows[1:]] == [
        (name, "InService", aws.endpoints[name]["EndpointConfigName"])
        for name in ("adopted", "shop")
    ]
