"""Reads the body as the container documents it, and calls nothing."""


def handler(data, context):
    data.read()
    return b"{}", "application/json"
