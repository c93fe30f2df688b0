"""`container_definition`, and the recipes for both SageMaker SDKs."""

import io
import json
import re
import tarfile

import pytest

from inference_kit.errors import UsageError
from inference_kit.tools import container_definition
from inference_kit.tools.aws.storage import S3Location
from inference_kit.tools.environment import ENDPOINT_NAME_VARIABLE
from tests.aws_account import ROLE
from tests.sdk_environments import ROOT, run_sdk_script
from tests.tools.aws.inspection import SHOP_FLAGS, describe_live, make_bucket


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (
            "--instance-type ml.g5.12xlarge --env A=1",
            {"instance_type": "ml.g5.12xlarge", "env": {"A": "1"}},
        ),
        ("--serverless --image 2.18", {"kind": "serverless", "image": "2.18"}),
        ("--async", {"kind": "async"}),
        ("--multi-model", {"kind": "multi-model"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ended security patches")
def test_definition_equals_deployed_container(aws, run_cli, make_archive, flags, keywords):
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags.split())[0] == 0
    deployed = describe_live(aws)[2]
    del deployed["Environment"][ENDPOINT_NAME_VARIABLE]
    assert container_definition(make_archive(), deployed["ModelDataUrl"], **keywords) == deployed
    if "multi-model" not in flags:
        assert container_definition(deployed["ModelDataUrl"], **keywords) == deployed


def test_invalid_archive_is_rejected_without_calling_aws(aws, make_archive, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.Endpoint.make_request", pytest.fail)
    path = make_archive(script="import tensorflow\ndef handler(d, c): pass\n")
    with pytest.raises(UsageError, match="tensorflow"):
        container_definition(path)
    assert ".us-west-2." in container_definition(path, region="us-west-2", check=False)["Image"]


@pytest.fixture
def generated_directory(aws, run_cli, models, tmp_path):
    """The output of `generate`. The model without a script is at s3://my-bucket/saved_model.tar.gz."""
    with tarfile.open(tmp_path / "saved_model.tar.gz", "w:gz") as tar:
        tar.add(models / "tabular/1", "1")
    make_bucket(aws, "my-bucket")
    aws.client("s3").upload_file(tmp_path / "saved_model.tar.gz", "my-bucket", "saved_model.tar.gz")
    exit_code, output = run_cli("generate", models / "tabular", "-o", tmp_path / "code")
    assert exit_code == 0, output
    return tmp_path / "code"


def test_source_dir_gets_the_environment_of_an_archive(generated_directory, make_archive):
    uri = "s3://my-bucket/saved_model.tar.gz"
    with pytest.warns(UserWarning, match="pip"):
        definition = container_definition(uri, source_dir=generated_directory)
    assert definition == container_definition(make_archive(), uri) != container_definition(uri)


def run_recipes(url, version, headings, directory):
    """Run the page's code blocks whose first line is one of `headings`."""
    page = (ROOT / "docs/sagemaker-sdk.md").read_text()
    blocks = dict(re.findall(r"```python\n# (.*?)\n(.*?)```", page, re.S))
    script = "".join(blocks[heading] for heading in headings)
    run_sdk_script(version, url, f"role = {ROLE!r}\n{script}", directory)


def list_containers(aws):
    models = [
        model for (resource_type, _), model in aws.created.items() if resource_type == "Model"
    ]
    return [model.get("PrimaryContainer") or model["Containers"][0] for model in models]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_sdk_recipe(aws, moto_url, make_archive, tmp_path, version):
    make_bucket(aws, "my-bucket")
    aws.client("s3").upload_file(make_archive(image="2.21"), "my-bucket", "model.tar.gz")
    trust_policy = (ROOT / "docs/iam/role-trust.json").read_text()  # v3 validates it
    aws.client("iam").create_role(RoleName="SageMaker", AssumeRolePolicyDocument=trust_policy)
    run_recipes(moto_url, version, ["Both SDKs", f"SDK {version}"], tmp_path)

    serving, batch = (
        container_definition("s3://my-bucket/model.tar.gz", instance_type="ml.m5.xlarge", kind=kind)
        for kind in ("real-time", "batch")
    )
    assert list_containers(aws) == [serving, batch]
    assert describe_live(aws, "churn")[2] == serving
    sagemaker = aws.client("sagemaker")
    (summary,) = sagemaker.list_transform_jobs()["TransformJobSummaries"]
    job = sagemaker.describe_transform_job(TransformJobName=summary["TransformJobName"])
    assert aws.created["Model", job["ModelName"]]["PrimaryContainer"] == batch
    assert job["TransformInput"]["SplitType"] == job["TransformOutput"]["AssembleWith"] == "Line"
    pipeline = sagemaker.describe_pipeline(PipelineName="churn")
    (step,) = json.loads(pipeline["PipelineDefinition"])["Steps"]
    assert step["Type"] == "RegisterModel"
    (registered,) = step["Arguments"]["InferenceSpecification"]["Containers"]
    assert registered["Environment"].items() >= serving.pop("Environment").items()
    assert registered.items() >= serving.items()


@pytest.mark.slow
def test_tensorflow_model_with_source_dir(aws, moto_url, generated_directory, make_archive):
    run_recipes(moto_url, "v2", ["SDK v2 with source_dir"], generated_directory.parent)
    (container,) = list_containers(aws)
    expected = container_definition(make_archive())
    assert container["Image"] == expected["Image"]
    assert container["Environment"].items() >= expected["Environment"].items()
    bucket, key = S3Location.parse(container["ModelDataUrl"])
    body = aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(body)) as tar:
        names = {name.lstrip("./") for name in tar.getnames()}
    assert names >= {"1/saved_model.pb", "code/inference.py", "code/inference_kit/__init__.py"}
    assert "code/requirements.txt" in names and "code/lib" not in names
