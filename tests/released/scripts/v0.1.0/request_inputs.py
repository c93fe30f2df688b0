import inference_kit as ik


def preprocess(inputs):
    return [[len(word) for word in text.split()] for text in inputs["text"]]


handler = ik.make_handler(preprocess, request_inputs={"text": str}, pad_value=0)
