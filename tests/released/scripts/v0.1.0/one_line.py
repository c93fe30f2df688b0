from inference_kit import handler
