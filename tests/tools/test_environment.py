"""The environment variables that an archive gets on each instance type."""

import json
import shutil

import pytest

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.records import TokenLayout, write_independence_record
from inference_kit.tools import environment
from inference_kit.tools.archive import tarball
from inference_kit.tools.check import unpack_temporarily
from inference_kit.tools.environment import (
    build_container_environment,
    estimate_requests_per_second,
)
from inference_kit.tools.files import list_files
from inference_kit.tools.hardware import Machine, parse_instance_type
from inference_kit.tools.tuning import (
    TUNING_RECORD_PATH,
    ServingSettings,
    TuningRecord,
    read_tuning,
)
from tests.tools.optimize.models import get_model

WORKERS, ONEDNN = "SAGEMAKER_GUNICORN_WORKERS", "TF_ENABLE_ONEDNN_OPTS"
MAX_BATCH_SIZE = "INFERENCE_KIT_MAX_BATCH_SIZE"
CHOICES_0_2_0 = {
    "graph": "exported",
    "max_batch_size": 32,
    "workers_per_vcpu": 1,
    "calls_per_vcpu": None,
    "threads_per_operation": 1,
    "onednn": None,
}
RECORD_0_2_0 = {
    "choices": CHOICES_0_2_0,
    "choices_with_no_script": CHOICES_0_2_0,
    "requests_per_second_per_vcpu": 50.0,
    "report": {"vcpus": 2},
}


def build_root(root, *tunings, model="dense", has_script=True):
    for version, tuning in enumerate(tunings, 1):
        directory = shutil.copytree(get_model(model) / "1", root / str(version))
        if tuning:
            tuning.write(directory)
    if has_script:
        (root / "code").mkdir()
    return root


def get_variables(root, instance_type="ml.m5.4xlarge"):
    return build_container_environment({}, root=root, instance_type=instance_type)


def test_instance_types_are_parsed_as_ec2_lists_them():
    import botocore.session
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    service = botocore.session.Session().get_service_model("sagemaker")
    names = [
        name
        for name in service.shape_for("ProductionVariantInstanceType").enum
        if name[3:] in INSTANCE_TYPES and name[3:6] not in ("inf", "trn", "dl1")
    ]
    assert len(names) > 200
    for name in names:
        expected, actual = INSTANCE_TYPES[name[3:]], parse_instance_type(name)
        gpu_count = sum(gpu["Count"] for gpu in expected.get("GpuInfo", {}).get("Gpus", []))
        assert (actual.vcpus, actual.gpus) == (expected["VCpuInfo"]["DefaultVCpus"], gpu_count), (
            name
        )
        assert 0.3 < actual.memory_gib / (expected["MemoryInfo"]["SizeInMiB"] / 1024) < 1.1, name
        assert actual.is_arm == ("arm64" in expected["ProcessorInfo"]["SupportedArchitectures"])


@pytest.mark.parametrize(
    ("instance_type", "worker_count"),
    [
        (None, None),
        ("ml.m5.large", "2"),
        ("ml.c6i.4xlarge", "12"),
        ("ml.m5.24xlarge", "72"),
        ("ml.g5.xlarge", "3"),
        ("ml.m9.metal", None),
    ],
)
def test_worker_count_scales_with_vcpus(instance_type, worker_count):
    assert get_variables(None, instance_type).get(WORKERS) == worker_count


def test_memory_limits_the_worker_count(monkeypatch):
    monkeypatch.setattr(environment, "detect_local_machine", lambda: Machine(64, memory_gib=6))
    assert environment.build_local_environment({})[WORKERS] == "4"


def test_user_variables_take_precedence_and_multi_model_has_one_worker():
    options = {"instance_type": "ml.m5.4xlarge"}
    assert build_container_environment({WORKERS: "3"}, **options)[WORKERS] == "3"
    assert WORKERS not in build_container_environment({}, **options, multi_model=True)


def test_each_gpu_gets_a_process_with_most_of_its_memory():
    env = get_variables(None, "ml.g5.12xlarge")
    count, margin = "SAGEMAKER_TFS_INSTANCE_COUNT", "SAGEMAKER_TFS_FRACTIONAL_GPU_MEM_MARGIN"
    assert env[count] == "4" and "SAGEMAKER_SAFE_PORT_RANGE" in env
    assert (1 - float(env[margin])) / 4 == pytest.approx(0.8)  # the container's formula
    assert margin not in build_container_environment({count: "2"}, instance_type="ml.g5.12xlarge")


def test_batch_job_concurrency_scales_with_workers():
    assert list(map(environment.compute_job_concurrency, ("ml.m5.large", "ml.m5.4xlarge"))) == [
        4,
        24,
    ]


@pytest.mark.parametrize(
    ("model", "instance_type", "expected"),
    [
        ("dense", "ml.m5.large", None),
        ("keras_cnn", "ml.m5.large", "1"),
        ("keras_cnn", None, "1"),
        ("keras_cnn", "ml.c6g.large", None),
        ("keras_cnn", "ml.g5.xlarge", None),
        ("layer_norm", "ml.m5.large", None),
        ("frozen_layer_norm", "ml.m5.large", "0"),
    ],
)
def test_onednn_default_depends_on_the_graph(tmp_path, model, instance_type, expected):
    root = build_root(tmp_path, None, model=model)
    assert get_variables(root, instance_type).get(ONEDNN) == expected


def test_encoder_gets_onednn_and_fewer_workers(tmp_path):
    root = build_root(tmp_path, None)
    write_independence_record(root / "1", {"serving_default": TokenLayout()})
    assert {ONEDNN: "1", WORKERS: "4"}.items() <= get_variables(root).items()


@pytest.mark.parametrize(
    ("model", "workers", "calls"), [("wide_dense", "8", "8"), ("embedding", "12", None)]
)
def test_wide_dense_graph_gets_fewer_workers_and_calls(tmp_path, model, workers, calls):
    variables = get_variables(build_root(tmp_path, None, model=model))
    assert (variables[WORKERS], variables.get("INFERENCE_KIT_CONCURRENT_CALLS")) == (workers, calls)


def test_default_applies_only_if_all_models_agree(tmp_path):
    root = build_root(tmp_path, None, model="keras_cnn", has_script=False)
    assert get_variables(root)[ONEDNN] == "1"
    shutil.copytree(get_model("centered") / "1", root / "2")
    assert ONEDNN not in get_variables(root)


def test_one_frozen_layer_norm_disables_onednn_for_the_archive(tmp_path):
    root = build_root(tmp_path, None, model="keras_cnn")
    shutil.copytree(get_model("frozen_layer_norm") / "1", root / "2")
    assert get_variables(root)[ONEDNN] == "0"


def test_tuned_choices_scale_to_the_instance_and_override_defaults(tmp_path):
    choices = ServingSettings(
        "frozen", 32, 1, calls_per_vcpu=2, threads_per_operation=1, onednn=False
    )
    root = build_root(
        tmp_path, TuningRecord(choices, requests_per_second_per_vcpu=50), model="keras_cnn"
    )
    expected = {
        WORKERS: "16",
        MAX_BATCH_SIZE: "32",
        "INFERENCE_KIT_CONCURRENT_CALLS": "32",
        "SAGEMAKER_TFS_INTRA_OP_PARALLELISM": "1",
        ONEDNN: "0",
    }
    assert expected.items() <= get_variables(root).items()
    assert estimate_requests_per_second(root, "ml.m5.4xlarge") == 800
    assert estimate_requests_per_second(root, "ml.g5.xlarge") is None


def test_no_script_gets_tf_serving_batching_and_no_workers(tmp_path):
    root = build_root(
        tmp_path,
        TuningRecord(ServingSettings(), ServingSettings(max_batch_size=64)),
        has_script=False,
    )
    env = get_variables(root)
    assert env["SAGEMAKER_TFS_MAX_BATCH_SIZE"] == "64" and WORKERS not in env


@pytest.mark.parametrize("instance_type", [None, "ml.m5.large", "ml.c6i.large", "ml.g5.xlarge"])
def test_bfloat16_requires_a_supporting_processor(tmp_path, instance_type):
    root = build_root(tmp_path, TuningRecord(ServingSettings("bfloat16")), None)
    get_variables(root, "ml.c7i.large")
    with pytest.raises(UsageError, match=r"bfloat16.*ml\.c7i"):
        get_variables(root, instance_type)


def test_record_is_ignored_after_a_version_is_added(tmp_path):
    assert (
        read_tuning(build_root(tmp_path, TuningRecord(ServingSettings(max_batch_size=32)), None))
        == TuningRecord()
    )


def test_record_is_ignored_with_a_warning_after_the_model_is_replaced(tmp_path, caplog):
    root = build_root(tmp_path, TuningRecord(ServingSettings(max_batch_size=32)))
    shutil.copytree(get_model("centered"), root, dirs_exist_ok=True)
    assert MAX_BATCH_SIZE not in get_variables(root)
    assert "model_hash does not match" in caplog.text


def test_record_is_valid_when_unpacked_without_weights(tmp_path):
    tuning = TuningRecord(ServingSettings(max_batch_size=32))
    tarball.write_archive(
        list_files(build_root(tmp_path / "root", tuning)), tmp_path / "model.tar.gz"
    )
    with unpack_temporarily(tmp_path / "model.tar.gz", include_weights=False) as root:
        assert read_tuning(root) == tuning


@pytest.mark.parametrize(
    ("model", "max_batch_size"), [("dense", 32), ("centered", None), ("attention", None)]
)
def test_record_of_0_2_0_batches_only_with_a_proof(tmp_path, model, max_batch_size):
    root, warnings = build_root(tmp_path, TuningRecord(), model=model), []
    (root / "1" / TUNING_RECORD_PATH).write_text(json.dumps(RECORD_0_2_0))
    tuning = read_tuning(root, warnings.append)
    expected = ServingSettings(**CHOICES_0_2_0 | {"max_batch_size": max_batch_size})
    assert tuning.choices == tuning.choices_with_no_script == expected
    assert len(warnings) == (max_batch_size is None)


def test_record_keys_are_those_of_0_2_0_and_the_hash(tmp_path):
    choices = ServingSettings(**CHOICES_0_2_0)
    root = build_root(tmp_path, TuningRecord(choices, choices, 50.0, {"vcpus": 2}))
    record = json.loads((root / "1/assets.extra/inference-kit-tuning.json").read_text())
    assert len(record.pop("model_hash")) == 64 and record == RECORD_0_2_0


@pytest.mark.parametrize("choices", [{"max_batch_size": "32"}, {"workers": 2}, {"graph": "x"}, 1])
def test_invalid_record_is_rejected(tmp_path, choices):
    root = build_root(tmp_path, TuningRecord())
    (root / "1" / TUNING_RECORD_PATH).write_text(
        json.dumps({"choices": choices, "choices_with_no_script": {}})
    )
    with pytest.raises(UsageError, match="not a valid tuning record"):
        read_tuning(root)


def test_malloc_arenas_scale_with_vcpus_unless_the_user_set_them():
    for instance_type, arena_count in [("ml.m5.large", 2), ("ml.m5.4xlarge", 16)]:
        tunables = get_variables(None, instance_type)["GLIBC_TUNABLES"]
        assert tunables == f"glibc.malloc.arena_max={arena_count}"
    assert "GLIBC_TUNABLES" not in build_container_environment({"MALLOC_ARENA_MAX": "8"})
