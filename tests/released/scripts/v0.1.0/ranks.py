import inference_kit as ik


def handler(data, context):
    scores = ik.predict(ik.input_handler(data, context), context)["score"]
    if len(scores) < 2:
        raise ik.BadRequest(f"Ranking needs at least 2 rows, got {len(scores)}.")
    return ik.output_handler({"rank": scores[:, 0].argsort().argsort()}, context)
