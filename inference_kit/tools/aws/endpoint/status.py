"""Formats the list of endpoints, and an endpoint's status, traffic, latency and error counts."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from inference_kit.errors import UsageError
from inference_kit.tools.aws import resources
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint import state
from inference_kit.tools.aws.endpoint.releases import format_size, format_time
from inference_kit.tools.aws.endpoint.state import ROLLBACK_FAILED, EndpointConfig, EndpointState


def format_endpoint_list(aws: AwsClient) -> list[str]:
    """Return a table of the endpoints that `deploy` created or took over."""
    rows = [("NAME", "STATUS", "MODIFIED", "RELEASE")]
    for summary in aws.list_items("sagemaker", "list_endpoints", "Endpoints", SortBy="Name"):
        if not (endpoint := state.find_endpoint(aws, name := summary["EndpointName"])):
            continue
        tags = resources.read_tags(aws, endpoint["EndpointArn"])
        config = (
            state.read_config(aws, release)
            if (release := state.get_config_name(endpoint))
            else None
        )
        if state.is_managed_endpoint(name, tags, config.tags if config else {}):
            modified = format_time(summary["LastModifiedTime"])
            rows.append((name, endpoint["EndpointStatus"], modified, release))
    if len(rows) == 1:
        return [f"inference-kit manages no endpoint in {aws.region}."]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_endpoint_status(aws: AwsClient, name: str, minutes: int) -> Iterator[str]:
    current = state.require_state(aws, name)
    yield f"{name} is {current.status} in {aws.region}"
    if reason := current.description.get("FailureReason"):
        yield f"Last failure: {reason}"
    if current.status == ROLLBACK_FAILED:
        yield f"It serves on old and new instances. Deploy, or run: inference-kit rollback {name}"

    yield "\nReleases"
    yield from _format_release(aws, "current", current.config)
    other_names = {
        "previous": current.config.tags.get(resources.PREVIOUS_TAG),
        "pending": current.description.get("PendingDeploymentSummary", {}).get(
            "EndpointConfigName"
        ),
    }
    for label, config_name in other_names.items():
        if config := config_name and state.read_config(aws, config_name):
            yield from _format_release(aws, label, config)

    for variant_name in current.config.variants:
        yield f"\nVariant {variant_name}"
        yield from _format_capacity(current, variant_name)
        try:
            yield from _format_traffic(aws, current, variant_name, minutes)
        except UsageError as error:
            yield f"  traffic   unknown: {error}"


def _format_release(aws: AwsClient, label: str, config: EndpointConfig) -> Iterator[str]:
    yield f"  {label:9} {config.name}"
    for model_name in config.model_names:
        model = state.find_model(aws, model_name)
        for container in state.resolve_containers(aws, model) if model else []:
            yield f"  {'':9} {state.get_model_data_uri(container)}"
            yield f"  {'':9} {container.get('Image', '').rpartition('/')[2]}"


def _format_capacity(current: EndpointState, variant_name: str) -> Iterator[str]:
    variants = current.config.variants
    instance_count = sum(
        summary.get("CurrentInstanceCount", 0)
        for summary in current.description.get("ProductionVariants", [])
        if summary["VariantName"] == variant_name
    )
    size = format_size(variants[variant_name] | {"InitialInstanceCount": instance_count})
    yield f"  size      {size}"
    for scaling in current.scaling:
        if scaling.variant_name == variant_name:
            yield f"  scaling   {scaling.target['MinCapacity']} to {scaling.target['MaxCapacity']}"
    weights = {name: variant.get("InitialVariantWeight", 1.0) for name, variant in variants.items()}
    if len(weights) > 1 and sum(weights.values()):
        yield f"  share     {weights[variant_name] / sum(weights.values()):.0%} of requests"


def _format_traffic(
    aws: AwsClient, current: EndpointState, variant_name: str, minutes: int
) -> Iterator[str]:
    dimensions = {"EndpointName": current.name, "VariantName": variant_name}
    end_time = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(minutes=1)
    query = {
        "Namespace": "AWS/SageMaker",
        "Dimensions": [{"Name": key, "Value": value} for key, value in dimensions.items()],
        "StartTime": end_time - timedelta(minutes=minutes),
        "EndTime": end_time,
        "Period": minutes * 60,  # a single period, because percentiles cannot be aggregated
    }

    def read_datapoint(metric: str, **statistics: list[str]) -> Arguments:
        response = aws.call_api(
            "cloudwatch", "get_metric_statistics", MetricName=metric, **query, **statistics
        )
        return dict(next(iter(response.get("Datapoints", [])), {}))

    def format_sum(metric: str) -> str:
        return f"{read_datapoint(metric, Statistics=['Sum']).get('Sum', 0):,.0f}"

    latency = read_datapoint("ModelLatency", Statistics=["Average", "SampleCount"])
    if "AsyncInferenceConfig" in current.config.arguments:  # async publishes no Invocations
        request_count = f"{latency.get('SampleCount', 0):,.0f}"
    else:
        request_count = format_sum("Invocations")
    yield f"  traffic   {request_count} requests in the last {minutes} minutes"
    if latency:
        percentiles = read_datapoint("ModelLatency", ExtendedStatistics=["p50", "p99"])
        microseconds = {"mean": latency["Average"], **percentiles.get("ExtendedStatistics", {})}
        values = (f"{name} {value / 1000:,.1f} ms" for name, value in microseconds.items())
        yield f"  latency   {', '.join(values)}"
    counts = (f"{format_sum(f'Invocation{digit}XXErrors')} {digit}xx" for digit in "45")
    yield f"  errors    {', '.join(counts)}"
