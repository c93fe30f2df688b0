"""Exports many models in one process: make_transformers_exports.py OUTPUT MODELS PROGRAM

MODELS is the output of make_transformers_models.py. PROGRAM is the exporter's module name; only
the models for which the kit selects it are exported.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

from inference_kit.tools.export.huggingface.architectures import parse_encoder_config
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.export.transformers_export import store_extras

output_root, models, program_name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
program = import_module(f"inference_kit.tools.export.programs.{program_name}")
is_direct = program_name == "encoder_model"
for records in sorted((models / "records").iterdir()):
    configs, directory = ModelConfigs(models / records.name), output_root / records.name / "1"
    if bool(parse_encoder_config(configs.model)) == is_direct:
        print("Exporting", records.name, flush=True)
        program.export_model(str(configs.directory), records / "tensors.npz", str(directory))
        record = json.loads((records / "reference.json").read_text())
        store_extras(configs, record, records / "tokenizer.json", directory)

if not is_direct:  # a checkpoint as Transformers 4 saved it for TensorFlow
    directory = output_root / "tensorflow-weights"
    shutil.copytree(models / "bert", directory, ignore=shutil.ignore_patterns("*.safetensors"))
    program.load_model(ModelConfigs(models / "bert"), "text-classifier").save_pretrained(directory)
