"""`deploy` of an archive that has a tuning record."""

import json
from dataclasses import asdict

import pytest

from inference_kit.tools.tuning import TUNING_RECORD_PATH, ServingSettings, TuningRecord
from tests.tools.aws.inspection import SHOP_FLAGS, describe_live


def make_tuning_record(**choices):
    return {f"1/{TUNING_RECORD_PATH}": json.dumps(asdict(TuningRecord(ServingSettings(**choices))))}


def test_tuned_settings_follow_instance_type_and_archive(aws, run_cli, make_archive):
    def read_settings():
        env = describe_live(aws)[2]["Environment"]
        return env.get("SAGEMAKER_GUNICORN_WORKERS"), env.get("INFERENCE_KIT_MAX_BATCH_SIZE")

    tuned = make_archive(
        "tuned.tar.gz", files=make_tuning_record(max_batch_size=32, workers_per_vcpu=1)
    )
    assert run_cli("deploy", tuned, *SHOP_FLAGS)[0] == 0
    assert read_settings() == ("2", "32")
    assert run_cli("deploy", "--name", "shop", "--instance-type", "ml.m5.4xlarge")[0] == 0
    assert read_settings() == ("16", "32")
    assert run_cli("deploy", make_archive(), "--name", "shop")[0] == 0
    assert read_settings() == ("12", None)


@pytest.mark.parametrize("flags", [(), ("--serverless",), ("--multi-model",)])
def test_bfloat16_is_rejected_on_unsupported_processor(aws, run_cli, make_archive, flags):
    exit_code, output = run_cli(
        "deploy", make_archive(files=make_tuning_record(graph="bfloat16")), *SHOP_FLAGS, *flags
    )
    assert exit_code == 1 and "--bfloat16" in output and "CreateModel" not in aws.calls
