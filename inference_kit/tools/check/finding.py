"""The result of one rule. The field names are keys of `check --json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    rule: str
    problem: str
    fix: str
    is_fault: bool = True  # False for a warning

    def __str__(self) -> str:
        return f"{self.problem} Fix: {self.fix}"
