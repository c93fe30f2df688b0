"""The options and the result of a check on a running endpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from inference_kit.errors import format_value
from inference_kit.tools.check.finding import Finding


@dataclass(frozen=True)
class LiveCheckOptions:
    sample: Path | None = None
    expect: Path | None = None
    tolerance: float | None = None
    compare: bool = True  # with a direct call of the model
    docker: bool = False
    docker_image: str | None = None  # default: AWS's image
    reference: Path | None = None  # a Hugging Face model directory


@dataclass(frozen=True)
class PredictionResult:
    model: str
    signature: str
    has_response: bool = True
    compared: tuple[str, ...] = ()  # names of the outputs that equal the model's
    verdict: str = "not compared"
    skipped_check: str | None = None  # what the comparison does not cover
    finding: Finding | None = None

    def add_finding(self, rule: str, problem: str, fix: str, is_fault: bool = True) -> Self:
        finding = Finding(rule, f"Model {format_value(self.model)}: {problem}", fix, is_fault)
        return replace(self, finding=finding)


@dataclass
class CheckResult:
    findings: list[Finding] = field(default_factory=list)
    predictions: list[PredictionResult] = field(default_factory=list)  # those without a fault
    skipped_checks: list[str] = field(default_factory=list)
    skip_reason: str | None = None  # why no prediction was made
