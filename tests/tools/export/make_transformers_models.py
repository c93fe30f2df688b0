"""Saves tiny models with random weights: make_transformers_models.py OUTPUT_DIRECTORY

Runs in the PyTorch environment. For each model NAME, it also writes the results of the export's
first step to records/NAME/, and PyTorch's outputs for irregular masks.
"""

import json
import shutil
import string
import sys
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from tokenizers.pre_tokenizers import ByteLevel

from inference_kit.tools.export.huggingface import tasks
from inference_kit.tools.export.programs import pipelines

ROOT = Path(sys.argv[1])
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TOKENS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "it", "and", "in"]
TOKENS += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + ".,"]
TEXT = {"vocab_size": len(TOKENS), "max_position_embeddings": 66, "pad_token_id": 1}
TEXT |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 16, "type_vocab_size": 2}
# Two layers, because the direct graph computes the last one differently.
ENCODER = TEXT | {"num_hidden_layers": 2, "intermediate_size": 24}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
PATCHES = {"image_size": 32, "patch_size": 8, **ENCODER}
CONFIGS = {
    **dict.fromkeys(("bert", "camembert", "mpnet", "roberta", "xlm-roberta"), ENCODER),
    "albert": {**TEXT, "embedding_size": 8},
    "bart": {
        **TEXT,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 16),
        "decoder_attention_heads": 2,
        "eos_token_id": 3,
    },
    "deberta-v2": {**TEXT, "relative_attention": True, "position_buckets": 8}
    | {"pos_att_type": ["p2c", "c2p"], "share_att_key": True, "norm_rel_ebd": "layer_norm"}
    | {"position_biased_input": False, "pooler_hidden_size": 16},
    "deberta": {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    | {"pooler_hidden_size": 16},
    "distilbert": {**ENCODER, "hidden_dim": 16},
    "electra": {**ENCODER, "embedding_size": 8},
    "mobilebert": {**TEXT, "embedding_size": 8, "intra_bottleneck_size": 8},
    "convnext": {**STAGES, "num_stages": 2},
    "convnextv2": {**STAGES, "num_stages": 2},
    "cvt": {"embed_dim": [4, 6, 12], "num_heads": [1, 2, 2], "depth": [1, 2, 3]},
    "deit": {**PATCHES, "architectures": ["DeiTForImageClassification"]},
    "dinov2": {**PATCHES, "image_size": 56},
    "regnet": {**STAGES, "embedding_size": 8, "groups_width": 4},
    "resnet": {**STAGES, "embedding_size": 8},
    "segformer": {"hidden_sizes": [4, 8, 10, 16], "depths": [1] * 4},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
    | {"window_size": 4},
    "vit": PATCHES,
}
SQUARE = {"height": 32, "width": 32}
CONVNEXT_PROCESSOR = {"image_processor_type": "ConvNextImageProcessor", "size": 32}
CONVNEXT_PROCESSOR |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROCESSORS = {
    "deit": {"image_processor_type": "DeiTImageProcessor", "size": 40, "crop_size": SQUARE},
    "dinov2": {"image_processor_type": "BitImageProcessor", "size": 48}
    | {"crop_size": {"height": 32, "width": 43}},
    "segformer": {"image_processor_type": "SegformerImageProcessor", "size": 64},
    "swin": {"image_processor_type": "ViTImageProcessor", "size": SQUARE, "resample": 3},
    "vit": {"size": 32},
}
# Right padding, left padding, holes, and no token.
MASKS = np.int32([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0], [1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 0]])


def save_model(
    name,
    model_type,
    task,
    labels=("bad", "fair", "good"),
    dtype=torch.float32,
    max_length=60,
    **overrides,
):
    settings = CONFIGS.get(model_type, TEXT) | {"id2label": dict(enumerate(labels))} | overrides
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, tasks.AUTO_CLASSES[task]).from_config(config)
    # Add noise, so that every weight affects the output.
    for key, weight in model.state_dict().items():
        if weight.is_floating_point() and "embed_positions" not in key:
            noise = 0.2 * torch.randn_like(weight)
            weight += noise.abs() if "running_var" in key else noise
    model.to(dtype).save_pretrained(ROOT / name)
    if task in tasks.IMAGE_TASKS:
        processor = PROCESSORS.get(model_type, CONVNEXT_PROCESSOR | {"crop_pct": 0.875})
        (ROOT / name / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        vocabulary = {token: index for index, token in enumerate(TOKENS)}
        tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=max_length)
        tokenizer.save_pretrained(ROOT / name)
    return model


def save_sentence_model(name, *pooling_modules, **options):
    encoder = modules.Transformer(str(ROOT / "encoder"), max_seq_length=24)
    model = sentence_transformers.SentenceTransformer(
        modules=[encoder, *pooling_modules], **options
    )
    model.save(str(ROOT / name), create_model_card=False)


def update_config(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@torch.no_grad()
def save_masked_outputs(name):
    # MPNet has no scaled_dot_product_attention, and lets a fully masked row attend to padding.
    reference = pipelines.ReferencePipeline(str(ROOT / name))
    mask = MASKS[:-1] if reference.model.config.model_type == "mpnet" else MASKS
    input_ids = np.random.default_rng(0).integers(1, 12, mask.shape, np.int32)
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    tensors = {key: torch.tensor(array).long() for key, array in inputs.items()}
    if reference.task == tasks.EMBEDDINGS:
        vectors = reference.pipeline.eval()(tensors)["sentence_embedding"]
        expected = vectors[:, : reference.pipeline.truncate_dim].numpy()
    else:
        expected = reference.model(**tensors).logits.numpy()
        expected = expected * mask[:, :, None] if expected.ndim == 3 else expected
    np.savez(ROOT / "records" / name / "masked.npz", expected=expected, **inputs)


torch.manual_seed(0)
for model_type in tasks.TEXT_TYPES:
    save_model(model_type, model_type, tasks.TEXT_CLASSIFIER)
for model_type in tasks.IMAGE_TYPES:
    save_model(model_type, model_type, tasks.IMAGE_CLASSIFIER)
MULTI_LABEL = {"problem_type": "multi_label_classification"}
save_model("entities", "bert", tasks.TOKEN_CLASSIFIER, TAGS, **MULTI_LABEL)
save_model("answers", "roberta", tasks.QUESTION_ANSWERING, ["start", "end"], max_length=None)
save_model("albert-answers", "albert", tasks.QUESTION_ANSWERING, ["start", "end"])
save_model("dinov2-embeddings", "dinov2", tasks.IMAGE_EMBEDDINGS)
save_model("vit-embeddings", "vit", tasks.IMAGE_EMBEDDINGS, qkv_bias=False, hidden_act="silu")
save_model("tanh-gelu", "bert", tasks.TEXT_CLASSIFIER, hidden_act="gelu_new", layer_norm_eps=0.1)
save_model("quick-gelu", "mpnet", tasks.EMBEDDINGS, hidden_act="quick_gelu")
save_model("multi-label", "distilbert", tasks.TEXT_CLASSIFIER, dtype=torch.bfloat16, **MULTI_LABEL)
save_model("unlimited-deberta", "deberta-v2", tasks.TEXT_CLASSIFIER, max_length=None)
save_model("split-tokens", "bert", tasks.TEXT_CLASSIFIER)
update_config(ROOT / "split-tokens/tokenizer_config.json", split_special_tokens=True)

# Byte-level BPE, in which a token includes the space before it.
merges = [("Ġ", letter) for letter in string.ascii_letters]
tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
vocabulary = {token: index for index, token in enumerate([*tokens, *map("".join, merges)])}
save_model("byte-entities", "roberta", tasks.TOKEN_CLASSIFIER, TAGS, vocab_size=len(vocabulary))
tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=merges, add_prefix_space=True)
tokenizer.save_pretrained(ROOT / "byte-entities")

# It attends only at distances from 64 to 90: 64 is the boundary of one of MPNet's buckets.
model = save_model(
    "long-mpnet", "mpnet", tasks.EMBEDDINGS, max_length=70, max_position_embeddings=72
)
model.encoder.relative_attention_bias.weight.data[[14, 30]] = 20
model.save_pretrained(ROOT / "long-mpnet")

save_model("one-label", "bert", tasks.RERANKER, ["LABEL_0"])
model = sentence_transformers.CrossEncoder(
    str(ROOT / "one-label"), activation_fn=torch.nn.Identity()
)
model.save(str(ROOT / "cross-encoder"), create_model_card=False)

save_model("encoder", "mpnet", tasks.EMBEDDINGS)
save_sentence_model("mean", modules.Pooling(16), modules.Normalize())
save_sentence_model("cls", modules.Pooling(16, "cls"))
(ROOT / "cls/sentence_bert_config.json").unlink()
(ROOT / "cls/sentence_distilbert_config.json").write_text('{"max_seq_length": 8}')
save_sentence_model(
    "dense",
    modules.Pooling(16, modules.Pooling.POOLING_MODES),
    modules.Dense(96, 8),
    truncate_dim=6,
    prompts={"query": 'the "query": ', "passage": "in it: "},
    default_prompt_name="query",
)

model = save_model("shards", "bert", tasks.TEXT_CLASSIFIER)
(ROOT / "shards/model.safetensors").unlink()
model.save_pretrained(ROOT / "shards", max_shard_size="5KB")

for directory in sorted(ROOT.iterdir()):
    record_directory = ROOT / "records" / directory.name
    record_directory.mkdir(parents=True)
    record = pipelines.record_predictions(
        str(directory),
        tensors_path=record_directory / "tensors.npz",
        tokenizer_path=str(record_directory / "tokenizer.json"),
    )
    (record_directory / "reference.json").write_text(json.dumps(record))
for name in ("bert", "distilbert", "roberta", "mpnet", "entities", "cls", "dense"):
    save_masked_outputs(name)

# The layout of old library versions: a pickle, and a vocabulary instead of tokenizer.json.
ignored = shutil.ignore_patterns("model*", "tokenizer.json")
shutil.copytree(ROOT / "shards", ROOT / "pickled", ignore=ignored)
torch.save(model.state_dict(), ROOT / "pickled/pytorch_model.bin")
(ROOT / "pickled/vocab.txt").write_text("\n".join(TOKENS))
