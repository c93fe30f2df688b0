from functools import cache
from pathlib import Path

from tests.model_cache import export_models


@cache
def get_model(name=""):
    """Return the read-only base directory of one of make_models.py's models, or their parent."""
    return export_models(Path(__file__).with_name("make_models.py")) / name
