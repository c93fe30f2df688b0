import inference_kit as ik


def preprocess(inputs):
    return (inputs["features"] - 0.5) / 0.25


def postprocess(outputs):
    return {"churn": outputs["score"][:, 0] > 0.5}


handler = ik.make_handler(preprocess=preprocess, postprocess=postprocess)
