"""Generates docs/cli.md from the argument parser. Run it with `./dev docs`."""

import argparse
from pathlib import Path

from inference_kit.tools.cli import COMMANDS, build_parser

PAGE = Path(__file__).parents[1] / "docs/cli.md"
INTRODUCTION = """\
# CLI reference

`./dev docs` generates this page from `inference-kit COMMAND --help`.

| Exit code | Meaning |
|---|---|
| 0 | Success |
| 1 | An error, or `check` found a fault. `--debug` shows the traceback. |
| 2 | Invalid arguments |
| 128 + N | Stopped by signal N, after cleanup |
"""


def format_argument(action):
    formatter = argparse.HelpFormatter("")
    return formatter._format_action_invocation(action).replace("|", r"\|")


def render_page():
    """Return the page. An option that an earlier command documents is listed by name only."""
    [subparsers] = build_parser(COMMANDS)._subparsers._group_actions
    lines, first_commands = [INTRODUCTION], {}
    for command, parser in subparsers.choices.items():
        summary = COMMANDS[command]
        lines += [f"## {command}\n", f"{summary[0].upper()}{summary[1:]}.\n"]
        rows, shared_options = [], {}
        for action in parser._actions:
            if action.dest in ("help", "debug") or action.help == argparse.SUPPRESS:
                continue
            name = format_argument(action)
            description = argparse.HelpFormatter("")._expand_help(action) if action.help else ""
            first_command = first_commands.setdefault((name, description), command)
            if first_command == command:
                rows.append(f"| `{name}` | {description.replace('|', r'\|')} |")
            else:
                short_name = (action.option_strings or [name])[-1]
                shared_options.setdefault(first_command, []).append(f"`{short_name}`")
        if rows:
            lines += ["| Argument | Description |", "|---|---|", *rows, ""]
        for first_command, names in shared_options.items():
            lines.append(f"As for [{first_command}](#{first_command}): {', '.join(names)}.\n")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page())
