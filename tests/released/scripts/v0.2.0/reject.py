import inference_kit as ik


def preprocess(inputs):
    ik.request().reject(inputs["age"] > 130, "Nobody is that old.")
    return inputs


handler = ik.make_handler(preprocess, error_lines=True)
