import sys

from inference_kit.tools.cli import main

sys.exit(main())
