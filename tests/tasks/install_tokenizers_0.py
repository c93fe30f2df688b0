"""Installs tokenizers 0.x beside the environment's 1.x: install_tokenizers_0.py DIRECTORY"""

import subprocess
import sys

command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"]
subprocess.run([*command, "--target", sys.argv[1], "tokenizers>=0.23,<1"], check=True)
