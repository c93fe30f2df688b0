"""The local endpoint: TF Serving or its emulator, behind an emulator of AWS's container."""
