"""An emulator of tensorflow_model_server, with its flags, responses and error messages.

The kit's codecs are tested against it, so it uses none of them.
"""
