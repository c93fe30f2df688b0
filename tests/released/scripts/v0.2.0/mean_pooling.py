import inference_kit as ik


def postprocess(outputs):
    mask = ik.request().inputs["attention_mask"][..., None]
    vectors = (outputs["last_hidden_state"] * mask).sum(axis=1) / mask.sum(axis=1)
    return vectors[:, :2].round(3)


handler = ik.make_handler(postprocess=postprocess)
