"""Reads a container's log from CloudWatch Logs."""

import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from inference_kit.errors import UsageError
from inference_kit.tools.aws.client import AwsClient, ResourceNotFoundError

_FAILURE_LINE_COUNT = 40  # per stream
_MAX_STREAMS = 4  # an instance has one stream, or two in a batch job or an async endpoint
_INGESTION_DELAY_MS = 60_000
_PAGE_SIZE = 10_000  # GetLogEvents' maximum
_MAX_PAGES = 100  # per stream: an idle instance logs only health checks
FILTER_WINDOW_HOURS = 24  # FilterLogEvents scans forward, so a search needs a start time
# nginx's access log line for a successful health check. Failed ones stay visible.
_HEALTH_CHECK = re.compile(r'\S+ - \S+ \[[^]]*\] "GET /ping HTTP/[\d.]+" 200 ')


class LogQuery(NamedTuple):
    group: str
    stream_prefix: str = ""
    filter_pattern: str = ""  # in CloudWatch Logs syntax
    show_health_checks: bool = False

    def is_visible(self, event: dict[str, Any]) -> bool:
        return self.show_health_checks or not _HEALTH_CHECK.match(event["message"])


class LogLine(NamedTuple):
    time_ms: int
    stream: str
    text: str


def get_endpoint_log(endpoint_name: str) -> LogQuery:
    return LogQuery(f"/aws/sagemaker/Endpoints/{endpoint_name}")


def get_job_log(job_name: str) -> LogQuery:
    return LogQuery("/aws/sagemaker/TransformJobs", f"{job_name}/")


def tail_log(aws: AwsClient, query: LogQuery, line_count: int, follow: bool) -> Iterator[LogLine]:
    """Yield the last `line_count` lines. If `follow` is true, then yield new lines forever."""
    start_ms = int(time.time() * 1000) - _INGESTION_DELAY_MS
    if query.filter_pattern:
        window_start_ms = start_ms - FILTER_WINDOW_HOURS * 3_600_000
        lines = list(deque(read_lines_since(aws, query, window_start_ms, False), line_count))
    else:
        lines = _read_stream_tails(aws, query, line_count)
    lines = sorted(lines, key=lambda line: line.time_ms)[-line_count:]
    yield from lines
    if follow:
        printed_lines = Counter(lines)
        start_ms = max(start_ms, lines[0].time_ms) if len(lines) == line_count else start_ms
        for line in read_lines_since(aws, query, start_ms, follow):
            if printed_lines[line]:
                printed_lines[line] -= 1
            else:
                yield line


def read_lines_since(
    aws: AwsClient, query: LogQuery, start_ms: int, follow: bool
) -> Iterator[LogLine]:
    """Yield every line from `start_ms` on. If `follow` is true, poll forever."""
    time_by_event_id: dict[str, int] = {}
    params = {"logGroupName": query.group, "logStreamNamePrefix": query.stream_prefix}
    params["filterPattern"] = query.filter_pattern
    params = {key: value for key, value in params.items() if value}
    while True:
        next_start_ms = max(start_ms, int(time.time() * 1000) - _INGESTION_DELAY_MS)
        events = aws.list_items("logs", "filter_log_events", "events", startTime=start_ms, **params)
        for event in events:
            if event["eventId"] not in time_by_event_id and query.is_visible(event):
                yield _parse_event(event, event["logStreamName"])
            if event["timestamp"] >= next_start_ms:
                time_by_event_id[event["eventId"]] = event["timestamp"]
        if not follow:
            return
        start_ms = next_start_ms
        time_by_event_id = {
            event_id: time_ms
            for event_id, time_ms in time_by_event_id.items()
            if time_ms >= start_ms
        }
        aws.sleep_intervals(0.3)


def report_log_tail(aws: AwsClient, query: LogQuery, min_creation_ms: int = 0) -> None:
    """Report the last lines after a failure. Do not raise if the log is unreadable."""
    try:
        lines = _read_stream_tails(aws, query, _FAILURE_LINE_COUNT, min_creation_ms)
    except ResourceNotFoundError:
        lines = []
    except UsageError as error:
        aws.report(f"The log in {query.group} could not be read: {error}")
        return
    if not lines:
        aws.report(f"The container wrote no log to {query.group}, except for health checks.")
    for previous, line in zip([None, *lines], lines, strict=False):
        if not previous or previous.stream != line.stream:
            aws.report(f"The end of {query.group}, stream {line.stream}:")
        aws.report(f"  {line.text}")


def _read_stream_tails(
    aws: AwsClient, query: LogQuery, line_count: int, min_creation_ms: int = 0
) -> list[LogLine]:
    """Return the last `line_count` lines of each of the most recently active streams."""
    # DescribeLogStreams cannot both sort by time and filter by prefix.
    params = {"orderBy": "LastEventTime", "descending": True, "PaginationConfig": {"MaxItems": 50}}
    params = {"logStreamNamePrefix": query.stream_prefix} if query.stream_prefix else params
    group = {"logGroupName": query.group}
    streams = [
        stream
        for stream in aws.list_items(
            "logs", "describe_log_streams", "logStreams", **group, **params
        )
        if stream["creationTime"] >= min_creation_ms
    ]
    streams.sort(key=lambda stream: stream.get("lastEventTimestamp", stream["creationTime"]))
    names = [stream["logStreamName"] for stream in streams[-_MAX_STREAMS:]]
    return [line for name in names for line in _read_stream_tail(aws, query, name, line_count)]


def _read_stream_tail(aws: AwsClient, query: LogQuery, stream: str, count: int) -> list[LogLine]:
    """Page backward. A page can be empty, and the stream ends only when the token repeats."""
    params = {"logGroupName": query.group, "logStreamName": stream, "limit": _PAGE_SIZE}
    events: list[dict[str, Any]] = []
    for _ in range(_MAX_PAGES):
        page = aws.call_api("logs", "get_log_events", **params)
        events[:0] = filter(query.is_visible, page["events"])
        token = page.get("nextBackwardToken")
        if len(events) >= count or token in (None, params.get("nextToken")):
            break
        params["nextToken"] = token
    else:
        aws.report(f"Read only the last {_MAX_PAGES} pages of {stream}. Use --minutes for more.")
    return [_parse_event(event, stream) for event in events[-count:]]


def _parse_event(event: dict[str, Any], stream: str) -> LogLine:
    """Replace control characters, so that a logged request cannot inject terminal escapes."""
    text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "?", event["message"].rstrip("\r\n"))
    return LogLine(event["timestamp"], stream, text.replace("\n", "\n  "))
