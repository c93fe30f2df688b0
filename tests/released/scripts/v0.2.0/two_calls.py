import inference_kit as ik


def handler(data, context):
    inputs = ik.input_handler(data, context)
    first = ik.predict(inputs, context)["y"]
    second = ik.predict(first * 10, context)["y"]  # model="ranker" would call another model
    return ik.output_handler(second, context)
