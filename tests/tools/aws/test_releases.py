"""The sample request, guardrails, `rollback`, and release retention."""

import hashlib
import json
import re

import pytest

from inference_kit.tools.archive.sample import STORED_SAMPLE_PREFIX
from inference_kit.tools.aws.endpoint import releases
from tests.aws_account import BUCKET, ROLE
from tests.tools.aws.inspection import (
    NO_RESOURCES,
    OLD_IMAGE,
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    describe_live,
    make_bucket,
    read_tags,
)

ERROR_RESPONSE = (500, '{"error": "No such feature."}')


def test_the_sample_is_the_flags_or_the_archives_or_synthetic(aws, run_cli, make_archive, tmp_path):
    (sample := tmp_path / "own.jsonl").write_text("[3]\n")
    stored = make_archive("stored.tar.gz", files={f"{STORED_SAMPLE_PREFIX}.csv": "1,2\n"})
    for argv in (
        [make_archive()],
        [stored],
        [stored, "--sample", sample],
        [stored, "--skip-sample"],
    ):
        assert run_cli("deploy", *argv, *SHOP_FLAGS, "--skip-check")[0] == 0
    synthetic, *from_files = [(headers["Content-Type"], body) for headers, body in aws.requests]
    assert [len(row) for row in json.loads(synthetic[1])["inputs"]] == [30, 30]
    assert from_files == [("text/csv", "1,2\n"), ("application/jsonlines", "[3]\n")]


@pytest.mark.parametrize("flags", [(), ("--serverless",), ("--async",), ("--multi-model",)])
def test_failed_smoke_test_rolls_back_update(aws, run_cli, make_archive, flags):
    def read_state():
        resources = aws.list_resources()
        return describe_live(aws), resources | {
            "objects": [o for o in resources["objects"] if ".out" not in o]
        }

    run_cli("deploy", make_archive("a.tar.gz"), *SHOP_FLAGS, *flags)
    before = read_state()
    aws.response = ERROR_RESPONSE
    exit_code, output = run_cli("deploy", make_archive("b.tar.gz"), *SHOP_FLAGS, "--env", "A=1")
    assert exit_code == 1 and "No such feature." in output and "--sample FILE" in output
    assert "previous release again" in output
    assert read_state()[1] == before[1] and read_state()[0][1:] == before[0][1:]


def test_undo_restores_current_instance_count(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    container = describe_live(aws)[2]
    aws.endpoints["shop"]["ProductionVariants"][0]["DesiredInstanceCount"] = 8
    aws.response = ERROR_RESPONSE
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--instances", 2)[0] == 1
    assert describe_live(aws)[1]["InitialInstanceCount"] == 8 and describe_live(aws)[2] == container


def test_a_new_endpoint_is_removed_only_if_it_fails_a_real_sample(
    aws, run_cli, make_archive, tmp_path
):
    (sample := tmp_path / "rows.csv").write_text("1,2\n")
    aws.response = ERROR_RESPONSE
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--sample", sample)[0] == 1
    assert aws.list_resources() == NO_RESOURCES
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert exit_code == 0 and "failed a synthetic request" in output


def test_client_error_fails_smoke_test_unless_script_parses_custom_format(
    aws, run_cli, make_archive
):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    aws.response = (415, "Send audio.")
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert exit_code == 0 and "failed a synthetic request" in output
    with_kit = make_archive(script="from inference_kit import handler\n")
    assert run_cli("deploy", with_kit, *SHOP_FLAGS, "--skip-check")[0] == 1


def test_denied_invoke_endpoint_is_a_warning(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    aws.denied_actions.add("invoke_endpoint")
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert exit_code == 0 and "deployed but not tested" in output and len(aws.updates) == 1


def test_guardrails_are_preserved_and_skipped_by_rollback(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--instances", 4)
    run_cli(
        "deploy",
        make_archive(),
        *SHOP_FLAGS,
        "--canary",
        25,
        "--alarm",
        "errors",
        "--alarm",
        "slow",
    )
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    run_cli("rollback", "shop")
    aws.response = ERROR_RESPONSE
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--canary", 10)
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--skip-sample")
    canary, inherited, rollback, _, undo, later = (
        call.get("DeploymentConfig") for call in aws.updates
    )
    routing = {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": 25}}
    wait = {"WaitIntervalInSeconds": 600}
    assert canary == {
        "BlueGreenUpdatePolicy": {"TrafficRoutingConfiguration": routing | wait},
        "AutoRollbackConfiguration": {"Alarms": [{"AlarmName": "errors"}, {"AlarmName": "slow"}]},
    }
    assert (inherited, rollback, undo, later) == (canary, None, None, canary)
    arn = aws.client("sagemaker").describe_endpoint(EndpointName="shop")["EndpointArn"]
    assert read_tags(aws, arn) == {"inference-kit": "shop"}


def test_an_alarm_alone_is_from_files_time_to_fire(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--alarm", "errors")
    policy = aws.endpoints["shop"]["LastDeploymentConfig"]["BlueGreenUpdatePolicy"]
    routing = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 600}
    assert policy == {"TrafficRoutingConfiguration": routing}


def test_rollback_returns_to_previous_or_named_release(aws, run_cli, make_archive):
    states = []
    for number in range(3):
        run_cli("deploy", make_archive(), *SHOP_FLAGS, "--env", f"N={number}")
        states.append(describe_live(aws)[1:])
    names = [variant["ModelName"] for variant, _ in states]

    assert "update_endpoint" in run_cli("rollback", "shop", "--dry-run")[1]
    assert describe_live(aws)[1:] == states[2]
    for flags, index in [((), 1), (("--to", names[2]), 2), (("--to", names[0]), 0)]:
        assert run_cli("rollback", "shop", *flags) == (0, f"shop runs {names[index]} again.\n")
        assert describe_live(aws)[1:] == states[index]
    create_unmanaged_endpoint(aws, "other")
    for flags, message in {
        (): "no earlier release",
        ("--to", names[0]): "already runs",
        ("--to", "other"): f"for --to, are: '{min(names[1:])}'",
    }.items():
        exit_code, output = run_cli("rollback", "shop", *flags)
        assert exit_code == 1 and message in output, output

    assert run_cli("delete", "shop")[0] == 0
    other = {resource_type: ["other"] for resource_type in ("endpoints", "configs", "models")}
    assert aws.list_resources() == NO_RESOURCES | other
    assert "There is no endpoint shop" in run_cli("rollback", "shop")[1]


def test_setting_changes_do_not_evict_earlier_archives(aws, run_cli, make_archive, monkeypatch):
    monkeypatch.setattr(releases, "_RETAINED_COUNT", 2)
    names, uris = [], []
    paths = [make_archive(f"{name}.tar.gz", files={"code/name": name}) for name in "abc"]
    for argv in [*([path] for path in paths), *(["--env", f"N={n}"] for n in range(3))]:
        assert run_cli("deploy", *argv, *SHOP_FLAGS)[0] == 0
        _, variant, container = describe_live(aws)
        names.append(variant["ModelName"])
        uris.append(container["ModelDataUrl"])
    resources = aws.list_resources()
    assert resources["configs"] == resources["models"] == [names[1], *names[-2:]]
    assert set(resources["objects"]) == {uris[1], uris[2]}
    assert run_cli("rollback", "shop", "--to", names[1])[0] == 0
    assert describe_live(aws)[2]["ModelDataUrl"] == uris[1]


def test_releases_shows_date_hash_image_and_settings(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws)
    path = make_archive(image="2.20")
    run_cli("deploy", path, *SHOP_FLAGS, "--take-over", "--env", "A=\x1b[2J", "--kms-key", "key")
    _, variant, container = describe_live(aws)
    exit_code, output = run_cli("releases", "shop")
    assert exit_code == 0
    assert re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", "DATE", output).splitlines() == [
        f"{variant['ModelName']} (current)",
        "  created   DATE",
        "  size      2 x ml.c5.large",
        f"  archive   {container['ModelDataUrl']}",
        f"  sha256    {hashlib.sha256(path.read_bytes()).hexdigest()}",
        "  image     tensorflow-inference:2.20.0-cpu-py312-amzn2023-sagemaker",
        '  env       A="\\u001b[2J"',
        '  setting   KmsKeyId="key"',
        f'  setting   ExecutionRoleArn="{ROLE}"',
        "shop (previous)",
        "  created   DATE",
        "  size      2 x ml.c5.large",
        "  archive   s3://external/model.tar.gz",
        "  sha256    unknown",
        "  image     tensorflow-inference:2.11-cpu",
        f'  setting   ExecutionRoleArn="{ROLE}"',
    ]


def test_rollback_to_overwritten_archive_is_rejected(aws, run_cli, make_archive):
    make_bucket(aws, "models")
    aws.client("s3").upload_file(str(make_archive()), "models", "model.tar.gz")
    run_cli("deploy", "s3://models/model.tar.gz", *SHOP_FLAGS)
    first_model = describe_live(aws)[1]["ModelName"]
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert run_cli("rollback", "shop", "--dry-run")[0] == 0
    aws.creation_times["Model", first_model] -= 3600  # the object is now newer than the model
    exit_code, output = run_cli("rollback", "shop")
    assert exit_code == 1 and "was overwritten" in output and len(aws.updates) == 1


def test_rollback_to_unmanaged_release_preserves_capacity(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws)
    run_cli("deploy", make_archive(image="2.20"), *SHOP_FLAGS, "--take-over")
    aws.endpoints["shop"]["ProductionVariants"][0]["DesiredInstanceCount"] = 7
    assert run_cli("rollback", "shop")[0] == 0
    _, variant, container = describe_live(aws)
    assert (variant["InitialInstanceCount"], container["Image"]) == (7, OLD_IMAGE)


@pytest.mark.parametrize("command", ["deploy", "rollback"])
def test_update_rollback_failed_status_is_repaired(aws, run_cli, make_archive, command):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    aws.endpoints["shop"]["EndpointStatus"] = "UpdateRollbackFailed"
    assert "inference-kit rollback shop" in run_cli("status", "shop")[1]
    argv = ["shop"] if command == "rollback" else [make_archive(), *SHOP_FLAGS]
    exit_code, output = run_cli(command, *argv)
    assert exit_code == 0 and "Delete" not in output
    assert aws.endpoints["shop"]["EndpointStatus"] == "InService"


def test_update_ending_in_update_rollback_failed_is_undone(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    before = aws.list_resources()
    aws.failure, aws.failed_status = "No capacity.", "UpdateRollbackFailed"
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 1
    assert aws.list_resources() == before and aws.endpoints["shop"]["EndpointStatus"] == "InService"


@pytest.mark.parametrize("shared_resource", ["archive", "model", "config", "component", "prefix"])
def test_shared_resources_are_not_deleted(aws, run_cli, make_archive, shared_resource, monkeypatch):
    monkeypatch.setattr(releases, "_RETAINED_COUNT", 1)
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    config, variant, container = describe_live(aws)
    url, sagemaker = container["ModelDataUrl"], aws.client("sagemaker")
    if shared_resource == "archive":
        assert run_cli("deploy", url, "--name", "other", "--role", ROLE)[0] == 0
    elif shared_resource == "model":
        create_unmanaged_endpoint(aws, "other", variant={"ModelName": variant["ModelName"]})
    elif shared_resource == "config":
        name = config["EndpointConfigName"]
        sagemaker.create_endpoint(EndpointName="other", EndpointConfigName=name)
    elif shared_resource == "component":
        create_unmanaged_endpoint(aws, "other")
        del aws.created["EndpointConfig", "other"]["ProductionVariants"][0]["ModelName"]
        aws.components["other"] = {"Container": {"ArtifactUrl": url}}
    else:
        multi_model = {"Mode": "MultiModel", "ModelDataUrl": url.rpartition("/")[0] + "/"}
        create_unmanaged_endpoint(aws, "other", container=multi_model)
    for _ in range(2):
        assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 0
    assert run_cli("delete", "shop")[0] == 0
    resources = aws.list_resources()
    assert resources["objects"] == [url]
    assert (variant["ModelName"] in resources["models"]) == (shared_resource in ("model", "config"))


def test_archive_is_retained_if_list_endpoints_is_denied(aws, run_cli, make_archive, monkeypatch):
    monkeypatch.setattr(releases, "_RETAINED_COUNT", 1)
    aws.denied_actions.add("list_endpoints")
    results = [run_cli("deploy", make_archive(), *SHOP_FLAGS) for _ in range(3)]
    assert results[2][0] == 0 and "older releases were not removed" in results[2][1]
    aws.denied_actions.clear()
    assert len(aws.list_resources()["objects"]) == 3


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_endpoint_of_released_version_is_managed(aws, run_cli, make_archive, version):
    """The names, tags and metadata are those that `deploy` of that version created."""
    name, tags = "shop-20261201-101500-0123abcd", [{"Key": "inference-kit", "Value": "shop"}]
    key = f"inference-kit/shop/{name}/model.tar.gz"
    make_bucket(aws, BUCKET)
    body, metadata = make_archive().read_bytes(), {"inference-kit-sha256": "0123"}
    aws.client("s3").put_object(Bucket=BUCKET, Key=key, Body=body, Metadata=metadata)
    default_hash = hashlib.sha256(b"SAGEMAKER_GUNICORN_TIMEOUT_SECONDS=60").hexdigest()[:6]
    defaults = [{"Key": "inference-kit-defaults", "Value": default_hash}] * (version == "0.2.0")
    container = {
        "Image": OLD_IMAGE.replace("2.11-cpu", "2.20.0-cpu-py312-amzn2023-sagemaker"),
        "ModelDataUrl": f"s3://{BUCKET}/{key}",
        "Environment": {"SAGEMAKER_GUNICORN_TIMEOUT_SECONDS": "60", "MINE": "1"},
    }
    size = {"InstanceType": "ml.m5.large", "InitialInstanceCount": 1}
    variants = [{"VariantName": "AllTraffic", "ModelName": name, **size}]
    sagemaker = aws.client("sagemaker")
    sagemaker.create_model(
        ModelName=name, ExecutionRoleArn=ROLE, PrimaryContainer=container, Tags=tags + defaults
    )
    sagemaker.create_endpoint_config(
        EndpointConfigName=name, ProductionVariants=variants, Tags=tags
    )
    sagemaker.create_endpoint(EndpointName="shop", EndpointConfigName=name, Tags=tags)

    assert name in run_cli("list")[1]
    output = run_cli("releases", "shop")[1]
    assert "sha256    0123" in output and ("TIMEOUT" in output) == (version == "0.1.0")
    assert "Schema changes" in run_cli("deploy", make_archive(model="mixed"), *SHOP_FLAGS)[1]
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 0
    assert (
        describe_live(aws)[2]["Environment"]["MINE"] == "1" and describe_live(aws)[2] != container
    )
    assert run_cli("rollback", "shop")[0] == 0
    assert (
        describe_live(aws)[0]["EndpointConfigName"] == name and describe_live(aws)[2] == container
    )
    assert run_cli("delete", "shop")[0] == 0
    assert aws.list_resources() == NO_RESOURCES
