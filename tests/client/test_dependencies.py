import subprocess
import sys

SCRIPT = """
import sys
for name in (
    *("boto3", "falcon", "google.protobuf", "google_crc32c", "grpc", "isal", "orjson", "packaging"),
    *("PIL", "pybase64", "simdjson", "tqdm"),
):
    sys.modules[name] = None
from inference_kit import Client
client = Client(sys.argv[1], model="mixed")
print(client.predict({"name": ["a"], "age": [2]})["months"])
"""


def test_client_needs_only_numpy_and_urllib3(url):
    process = subprocess.run([sys.executable, "-c", SCRIPT, url], capture_output=True, text=True)
    assert process.stdout == "[24.]\n", process.stderr
