"""`inference-kit invoke`"""

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="an endpoint's name, or a URL")
    add("files", nargs="+", metavar="FILE", help="a file, several images, or - for standard input")
    add("-o", "--output", type=Path, metavar="FILE", help="a new file for the response")
    add("--content-type", metavar="TYPE", help="default: by the file's name or first bytes")
    add("--accept", metavar="TYPE", help="default: by the name of --output, else JSON")
    add("--model", help="a model inside the archive")
    add("--model-version", type=int, metavar="N")
    add("--signature")
    add("--outputs", metavar="A,B", help="only these outputs")
    add("--target-model", metavar="ARCHIVE", help="an archive of a multi-model endpoint")
    add("--variant", metavar="NAME", help="a production variant of the endpoint")
    add("--inference-component", metavar="NAME", help="an inference component of the endpoint")
    add("--inference-id", metavar="ID", help="stored with the request in captured data")
    add("--async-input", metavar="S3_URI", help="async endpoints: the S3 prefix for the request")
    add("--timeout", type=float, metavar="SECONDS", help="default: 70, or 3600 if async")
    add("--region", help="default: the region in your AWS configuration")
    add("--profile", help="a profile of your AWS configuration")


def run(args: argparse.Namespace) -> int:
    from inference_kit.client import Client, payloads
    from inference_kit.codecs import media
    from inference_kit.errors import UsageError
    from inference_kit.tools.files import replace_atomically

    if args.output and args.output.exists():
        raise UsageError(
            f"{args.output} exists, and nothing is overwritten. Pass another --output."
        )
    if len(args.files) > 1 and args.content_type:
        raise UsageError("--content-type requires a single FILE.")
    if len(args.files) > 1:
        body, content_type = payloads.encode_request([Path(name) for name in args.files])
    else:
        path = Path(args.files[0])
        body = sys.stdin.buffer.read() if args.files == ["-"] else path.read_bytes()
        content_type = args.content_type or payloads.detect_content_type(path, body)

    session = None
    if "://" not in args.target and (args.region or args.profile):
        from inference_kit.tools.aws.client import AwsClient

        session = AwsClient(print, args.region, args.profile).session
    client = Client(
        args.target,
        model=args.model,
        version=args.model_version,
        signature=args.signature,
        outputs=args.outputs and args.outputs.split(","),
        target_model=args.target_model,
        variant=args.variant,
        inference_component=args.inference_component,
        inference_id=args.inference_id,
        timeout=args.timeout,
        session=session,
        async_input=args.async_input,
    )
    output_type = media.detect_by_file_name(args.output or "")
    accept = {media.BINARY: media.JSON, media.IMAGE: media.PNG}.get(output_type, output_type)
    response = client.invoke(body, content_type, args.accept or accept)

    is_text = response.content_type.startswith("text/") or "json" in response.content_type
    newline = b"\n" if is_text and not response.body.endswith(b"\n") else b""
    if args.output:
        with replace_atomically(args.output) as file:
            file.writelines([response.body, newline])
    elif is_text or not sys.stdout.isatty():
        sys.stdout.buffer.writelines([response.body, newline])
        sys.stdout.buffer.flush()
    else:
        raise UsageError(f"The response is {response.content_type}, which is binary. Pass -o FILE.")
    return 0
