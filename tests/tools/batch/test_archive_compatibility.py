import argparse

import pytest

from inference_kit.errors import UsageError
from inference_kit.options import parse_environment_options
from inference_kit.tools.batch import archive_compatibility
from inference_kit.tools.batch.rules import JobFlags, derive_job_rules
from inference_kit.tools.commands import table_flags


@pytest.fixture
def root(tmp_path):
    (tmp_path / "code/lib").mkdir(parents=True)
    script = "import inference_kit as ik\nhandler = ik.make_handler(keep=['id'], missing=0)\n"
    (tmp_path / "code/inference.py").write_text(script)
    return tmp_path


def parse_variables(*flags):
    parser = argparse.ArgumentParser()
    table_flags.add_table_arguments(parser)
    options = table_flags.get_table_options(parser.parse_args(flags))
    return dict(table_flags.format_variable(*option) for option in options.items())


def test_flags_reach_the_container_as_options():
    flags = ["--columns=,a,b", "--keep=id, name", "--missing=nan,zip=007,age=30", "--no-header"]
    assert parse_environment_options(parse_variables(*flags, "--separator=tab", "--decimal=,")) == {
        "columns": [None, "a", "b"],
        "keep": ["id", "name"],
        "missing": {"*": "nan", "zip": "007", "age": 30},
        "header": False,
        "separator": "\t",
        "decimal": ",",
    }


def test_flag_that_the_script_overrides_is_rejected(root):
    archive_compatibility.validate_job_options(
        root, parse_variables("--keep=id", "--missing=0", "--decimal=,")
    )
    with pytest.raises(UsageError, match="overrides --keep"):
        archive_compatibility.validate_job_options(root, parse_variables("--keep=name"))


def test_flag_that_an_old_kit_ignores_is_rejected(root):
    (root / "code/lib/inference-kit.json").write_text('{"inference_kit": "0.1.0"}')
    archive_compatibility.validate_job_options(
        root, parse_variables("--columns=a,b", "--error-lines")
    )
    with pytest.raises(UsageError, match="too old for --decimal"):
        archive_compatibility.validate_job_options(root, parse_variables("--decimal=,"))


def test_parquet_requires_its_library_and_unsplit_files(root):
    rules = derive_job_rules({"a.csv": 1}, JobFlags(accept="application/x-parquet"))
    assert (rules.split, rules.assemble_lines) == ("None", False)
    with pytest.raises(UsageError, match="--parquet"):
        archive_compatibility.validate_parquet_support(root, rules)
    (root / "code/lib/pyarrow").mkdir()
    archive_compatibility.validate_parquet_support(root, rules)
