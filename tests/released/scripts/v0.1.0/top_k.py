import inference_kit as ik


def postprocess(outputs):
    return ik.top_k(outputs["probabilities"], k=5)  # labels=[...] gives names, not indices


handler = ik.make_handler(pixels="imagenet", postprocess=postprocess)
