import inference_kit as ik


def preprocess(inputs):
    return [[len(word) for word in text.split()] for text in inputs["text"]]


def postprocess(outputs):
    return outputs["y"].sum(axis=1)


handler = ik.make_handler(preprocess, postprocess, request_inputs={"text": str}, pad_value=0)
