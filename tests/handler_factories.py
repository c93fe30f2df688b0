"""Factories for equivalent handlers that only call the model."""

import inference_kit as ik


def create_default_handler(**options):
    return ik.make_handler(**options)


def create_handler_with_identity_hooks(**options):
    return ik.make_handler(lambda inputs: inputs, lambda outputs: outputs, **options)


def create_function_handler(**options):
    def handler(data, context):
        inputs = ik.input_handler(data, context, **options)
        return ik.output_handler(ik.predict(inputs, context), context)

    return handler


def create_reading_handler(**options):
    def handler(data, context):
        inputs = ik.input_handler(data, context, **options)
        assert all(inputs[name].shape is not None for name in inputs)
        return ik.output_handler(ik.predict(inputs, context), context)

    return handler


def create_copying_handler(**options):
    def handler(data, context):
        inputs = dict(ik.input_handler(data, context, **options))
        return ik.output_handler(dict(ik.predict(inputs, context, **options)), context)

    return handler


HANDLER_FACTORIES = [
    create_default_handler,
    create_handler_with_identity_hooks,
    create_function_handler,
    create_reading_handler,
    create_copying_handler,
]
INPUT_READING_FACTORIES = [
    create_handler_with_identity_hooks,
    create_reading_handler,
    create_copying_handler,
]
