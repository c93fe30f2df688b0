"""A small WordPiece tokenizer, and tokenizers 0.x in the same process as 1.x."""

import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tests.model_cache import export_models

VOCABULARY = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "Ann", "Lee", "in", "Oslo", "##berg", "."]
_MATCHING = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": index, "content": token, "special": True, **_MATCHING}
        for index, token in enumerate(VOCABULARY[:4])
    ],
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 0]},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {token: index for index, token in enumerate(VOCABULARY)},
    },
}
_version_0_modules = {}  # an extension module can be initialized only once


def _remove_tokenizers_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "tokenizers"]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def use_tokenizers_0():
    """Make `import tokenizers` return version 0.x inside the block, and yield that module."""
    directory = str(export_models(Path(__file__).with_name("install_tokenizers_0.py")))
    version_1_modules = _remove_tokenizers_modules()
    sys.modules.update(_version_0_modules)
    sys.path.insert(0, directory)
    try:
        yield import_module("tokenizers")
    finally:
        sys.path.remove(directory)
        _version_0_modules.update(_remove_tokenizers_modules())
        sys.modules.update(version_1_modules)
