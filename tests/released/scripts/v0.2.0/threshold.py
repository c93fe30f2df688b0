# code/inference.py
import inference_kit as ik

handler = ik.make_handler(postprocess=lambda outputs: outputs["score"] > 0.5)
