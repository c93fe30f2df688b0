"""The single entry point for AWS API calls, so that a dry run can print each change instead."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from inference_kit.errors import UsageError, format_value

POLL_SECONDS = 10.0
ACCOUNT_ID_PLACEHOLDER = "ACCOUNT"  # the account ID in an offline dry run
_CONSISTENCY_ATTEMPTS = 6

type Arguments = dict[str, Any]  # of an API call, with the API's parameter names


class ResourceNotFoundError(UsageError):
    """The resource does not exist."""


class AccessDeniedError(UsageError):
    """The caller's IAM policy does not allow the call."""


class AwsClient:
    def __init__(
        self,
        report: Callable[[str], None],
        region: str | None = None,
        profile: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self.report = report
        self.dry_run = dry_run
        with translate_errors("Reading the AWS configuration"):
            self.session = boto3.Session(region_name=region, profile_name=profile)
        if not self.session.region_name:
            raise UsageError("No AWS region is set. Pass --region, or set AWS_DEFAULT_REGION.")
        self.region: str = self.session.region_name
        self.is_offline = dry_run  # a dry run needs no credentials until `enable_reads`
        self._service_clients: dict[str, Any] = {}
        self._account_id: str | None = None

    def enable_reads(self) -> None:
        """Let a dry run read from AWS, if AWS is reachable."""
        self.is_offline = False
        try:
            self.report(f"Comparing with the account {self.account_id} in {self.region}.")
        except UsageError as error:
            self.is_offline = True
            self.report(f"AWS could not be read, so these calls are for a new endpoint. {error}")

    def get_service_client(self, service: str) -> Any:
        if service not in self._service_clients:
            retries = {"mode": "standard", "max_attempts": 2 if self.dry_run else 8}
            config = Config(retries=retries, connect_timeout=10)
            with translate_errors("Reading the AWS configuration"):
                self._service_clients[service] = self.session.client(service, config=config)
        return self._service_clients[service]

    def call_api(self, service: str, operation: str, **params: Any) -> Arguments:
        with translate_errors(f"{service}.{operation}"):
            return dict(getattr(self.get_service_client(service), operation)(**params))

    def find_resource(self, service: str, operation: str, **params: Any) -> Arguments | None:
        """Like `call_api`, but return None if the resource does not exist."""
        try:
            return self.call_api(service, operation, **params)
        except ResourceNotFoundError:
            return None

    def list_items(self, service: str, operation: str, key: str, /, **params: Any) -> Iterator[Any]:
        """Yield the items under `key` from every page of a paginated operation."""
        with translate_errors(f"{service}.{operation}"):
            paginator = self.get_service_client(service).get_paginator(operation)
            for page in paginator.paginate(**params):
                yield from page.get(key, [])

    def apply_change(self, service: str, operation: str, **params: Any) -> Arguments:
        """Make a mutating call, or print it in a dry run."""
        if self.dry_run:
            self.print_call(service, operation, **params)
            return {}
        # AWS is eventually consistent: a call may not yet see the resource that was just created.
        for attempt in range(1, _CONSISTENCY_ATTEMPTS):
            if (response := self.find_resource(service, operation, **params)) is not None:
                return response
            self.sleep_intervals(attempt / _CONSISTENCY_ATTEMPTS)
        return self.call_api(service, operation, **params)

    def delete_resource(self, service: str, operation: str, /, **params: Any) -> None:
        """Like `apply_change`, but succeed if the resource does not exist."""
        (self.print_call if self.dry_run else self.find_resource)(service, operation, **params)

    def print_call(self, service: str, operation: str, **params: Any) -> None:
        self.report(f"{service}.{operation} {json.dumps(params, indent=2, default=str)}")

    def sleep_intervals(self, interval_count: float = 1) -> None:
        time.sleep(interval_count * POLL_SECONDS)

    @property
    def account_id(self) -> str:
        if self.is_offline:
            return ACCOUNT_ID_PLACEHOLDER
        if not self._account_id:
            self._account_id = str(self.call_api("sts", "get_caller_identity")["Account"])
        return self._account_id

    def resolve_role_arn(self, role: str) -> str:
        if re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", role):
            return role
        if not re.fullmatch(r"[\w+=,.@-]{1,64}", role):
            raise UsageError(f"--role is {format_value(role)}; expected an IAM role's name or ARN.")
        if self.is_offline:
            partition = self.session.get_partition_for_region(self.region)
            return f"arn:{partition}:iam::{self.account_id}:role/{role}"
        return str(self.call_api("iam", "get_role", RoleName=role)["Role"]["Arn"])

    @contextmanager
    def undo_on_failure(
        self, undo: Callable[[], None], hint: str, action: str = "Undoing this command's changes"
    ) -> Iterator[None]:
        """Call `undo` on any exception or interrupt, then re-raise it even if `undo` fails."""
        try:
            yield
        except BaseException as failure:
            if not self.dry_run:
                try:
                    self.report(f"{str(failure) or 'Interrupted.'}\n{action}. Let it finish.")
                    undo()
                except (UsageError, KeyboardInterrupt) as error:
                    cause = str(error) or "interrupted"
                    self.report(f"The cleanup stopped ({cause}), and billing may continue. {hint}")
            raise


def is_access_denied(error: BaseException | None) -> bool:
    """Return whether `error` is boto3's exception for a call that IAM does not allow."""
    code: str = getattr(error, "response", {}).get("Error", {}).get("Code", "")
    return code == "403" or code.startswith("AccessDenied")


@contextmanager
def translate_errors(action: str) -> Iterator[None]:
    """Convert boto3's exceptions to UsageError."""
    try:
        yield
    except NoCredentialsError:
        raise UsageError(
            "No AWS credentials are configured. Run `aws configure`, or pass --profile."
        ) from None
    except ClientError as error:
        code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
        description = f"{action} failed ({code}): {message}"
        # SageMaker has no error code for a missing endpoint, config, model or model package.
        is_not_found = re.search(r"(?i)^Could not find|model ?package.*not (exist|found)", message)
        if is_not_found or code.startswith(("404", "ResourceNotFound", "ObjectNotFound")):
            raise ResourceNotFoundError(description) from error
        raise (AccessDeniedError if is_access_denied(error) else UsageError)(description) from error
    except (BotoCoreError, Boto3Error) as error:
        raise UsageError(f"{action} failed: {error}") from error
