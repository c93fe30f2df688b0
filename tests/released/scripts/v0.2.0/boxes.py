# code/inference.py
import inference_kit as ik


def postprocess(outputs):
    pictures = ik.request().pictures["input"]
    boxes = zip(pictures, outputs["detection_boxes"])
    return [picture.boxes(each, "yxyx", normalized=True).round() for picture, each in boxes]


handler = ik.make_handler(postprocess=postprocess, image_size=(300, 300), resize="pad")
