"""Enables oneDNN for the models that gain from it, and disables it where it changes results.

Only a multi-model endpoint starts TF Serving after an archive's code has run.
"""

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.runtime import settings
from inference_kit.tfs.saved_model.layout import find_saved_models
from inference_kit.tfs.saved_model.reader import has_frozen_layer_norm, prefers_onednn


def patch_tfs_command(tfs_utils: Any) -> None:
    """Wrap `tfs_command` of AWS's tfs_utils.py. Checked against image 2.20."""
    build_command = tfs_utils.tfs_command

    def build_onednn_command(*arguments: Any, **keywords: Any) -> str:
        command: str = build_command(*arguments, **keywords)
        with suppress(UsageError, OSError):  # TF Serving reports an unreadable model
            config = Path(arguments[2]).read_text("utf-8")
            for root in map(Path, re.findall(r"base_path: '(.*)'", config)):
                if not (root / "code/lib/inference_kit").is_dir():
                    continue
                directories = list(find_saved_models(root))
                if any(map(has_frozen_layer_norm, directories)):
                    return f"env TF_ENABLE_ONEDNN_OPTS=0 {command}"
                if all(map(prefers_onednn, directories)):
                    return f"env TF_ENABLE_ONEDNN_OPTS=1 {command}"
        return command

    if platform.machine() == "x86_64" and not settings.has_onednn_setting():
        tfs_utils.tfs_command = build_onednn_command
