"""The kit, with all its validation and its log line."""

import inference_kit as ik

handler = ik.make_handler(pixels="0-1")
