import json

import inference_kit as ik


def handler(data, context):
    rows = ik.input_handler(data, context)["features"]
    scores = ik.predict((rows - 0.5) / 0.25, context)["score"]
    return json.dumps({"churn": (scores[:, 0] > 0.5).tolist()}), "application/json"
