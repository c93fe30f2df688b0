"""The value of INFERENCE_KIT_TABLE_SAMPLE: the header line of a batch job's files.

SageMaker splits a file at any line, so only the first chunk has the header. The format, a line
count and the text, compressed, is the one that the archives of 0.2.0 read.
"""

import base64
import zlib


def encode_job_header(line: str) -> str:
    return base64.b64encode(zlib.compress(f"1 {line}".encode(), 9)).decode()


def decode_job_header(value: str | None) -> str:
    return zlib.decompress(base64.b64decode(value)).decode().partition(" ")[2] if value else ""
