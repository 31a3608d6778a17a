"""Tiny models and rows for the tasks with labels."""

import io
import json
import random
from pathlib import Path
from string import ascii_letters

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel, CLIPTokenizer, GemmaTokenizer

from fedloom.recipe.loading import load_recipe
from tests.support import tiny

TOPICS = {"cat": "abc", "dog": "mno", "owl": "xyz"}  # each label's texts have letters of their own
OWN_TASK = Path(__file__).parents[2] / "examples" / "own_task.py"
SEGMENTATION = f"{OWN_TASK.with_name('segmentation.py')}:Segmentation"
TABLES = {"table": ["smoker"], "table-number": ["pressure"], "table-survival": ["months", "died"]}
HOSPITAL_TASKS = ("multi-label", "token-classification", "preference", "segmentation", *TABLES)
_PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
_SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def texts(count=30):
    chooser = random.Random(0)
    return [
        {"text": " ".join("".join(chooser.choices(letters, k=2)) for _ in range(3)), "label": label}
        for _ in range(count)
        for label, letters in TOPICS.items()
    ]


def coded_texts(count=30):
    """A text has up to two of the labels."""
    rows = texts(count)
    others = random.Random(1).choices([*rows, *[None] * len(rows)], k=len(rows))
    return [
        {"text": f"{row['text']} {other['text']}", "label": [row["label"], other["label"]]}
        if other
        else {"text": row["text"], "label": [row["label"]]}
        for row, other in zip(rows, others, strict=True)
    ] + [{"text": f"{number} {number}", "label": []} for number in range(count // 3)]


def tagged(count=90):
    """Words of a cat's letters are entities of one or two words, and those of a dog's of one."""
    chooser, rows = random.Random(0), []
    for _ in range(count):
        kinds = chooser.choices(list(TOPICS), k=chooser.randint(2, 7))
        tags = [
            "O" if kind == "owl" else f"{'I' if kind == before == 'cat' else 'B'}-{kind}"
            for before, kind in zip([None, *kinds], kinds, strict=False)
        ]
        rows.append(
            {"tokens": ["".join(chooser.choices(TOPICS[k], k=2)) for k in kinds], "tags": tags}
        )
    return rows


def pairs(count=30):
    return [
        {"prompt": row["instruction"] + row["input"], "chosen": row["output"], "rejected": "no"}
        for row in tiny.rows(count)
    ]


def outlined(count=60):
    """The mask has the image's bright row."""

    def mask(row):
        file = io.BytesIO()
        Image.open(io.BytesIO(row["image"])).point(lambda v: 255 * (v == 255)).save(file, "PNG")
        return file.getvalue()

    return [{"image": row["image"], "mask": mask(row)} for row in images(count // 3)]


def png(label, seed, size=8):
    """A bright row of pixels that tells the label, in noise."""
    pixels = np.random.default_rng(seed).integers(0, 120, (size, size), dtype=np.uint8)
    pixels[2 * list(TOPICS).index(label)] = 255
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def images(count=30):
    labels = list(TOPICS) * count
    return [{"image": png(label, seed), "label": label} for seed, label in enumerate(labels)]


def points(sites=2, count=40, groups=1):
    """Three clouds in the plane. Each group of sites has its own names for them."""
    chooser, rows = random.Random(0), []
    for site in range(sites):
        for number in range(count):
            x, y = [(2, 0), (-1, 2), (-1, -2)][number % 3]
            rows.append(
                {
                    "x": round(chooser.gauss(x, 0.9), 4),
                    "y": round(chooser.gauss(y, 0.9), 4),
                    "label": list(TOPICS)[(number + site % groups) % 3],
                    "site": f"site-{site}",
                }
            )
    return rows


def patients_as_csv(count=120):
    chooser, lines = random.Random(0), ["age,weight,stage,smoker,pressure,months,died"]
    for number in range(count):
        age, weight = chooser.randint(30, 90), chooser.randint(50, 110) if number % 9 else "NA"
        outcomes = ["no", "yes"][age > 60], age + chooser.randint(50, 70), 100 - age, number % 3 % 2
        lines.append(",".join(map(str, (age, weight, "I" * (1 + number % 3), *outcomes))))
    return "\n".join(lines)


def save_encoder(folder, architecture="bert", auto_class=AutoModel, seed=0, **settings):
    tokenizer = tiny.byte_tokenizer(chat_template=None)
    tokenizer.pad_token = "<end>"
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.3,
        **_SMALL | settings,
    )
    torch.manual_seed(seed)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_vision_model(folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "vit", image_size=8, patch_size=4, initializer_range=0.3, **_SMALL
    )
    AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    return folder


def save_two_towers(folder, family="siglip", text_width=16, image_width=16):
    tokenizer = tiny.byte_tokenizer(chat_template=None)
    tokenizer.pad_token, tokenizer.bos_token = "<end>", "<turn>"
    marks = {"<turn>": tokenizer.bos_token_id, "<end>": tokenizer.eos_token_id}
    frame = "<turn> $A <end>" if family == "clip" else "$A <end>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(frame, None, [*marks.items()])
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 24, "hidden_size": text_width}
    text |= {"bos_token_id": marks["<turn>"], "eos_token_id": marks["<end>"], "pad_token_id": None}
    vision = {"image_size": 8, "patch_size": 4, "hidden_size": image_width}
    config = AutoConfig.for_model(family, text_config=_SMALL | text, vision_config=_SMALL | vision)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    return folder


def save_siglip_2(folder, naflex=False):
    """With Gemma's tokenizer, in which a word's token holds the space before it."""
    merges = [("▁", letter) for letter in ascii_letters]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *ascii_letters]
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    tokenizer = GemmaTokenizer(vocabulary, merges, add_bos_token=False, add_eos_token=True)
    tokenizer.save_pretrained(folder)
    text = {"vocab_size": len(vocabulary), "max_position_embeddings": 24}
    vision, processor = {"patch_size": 4, "image_size": 8}, _PROCESSOR
    if naflex:  # which keeps an image's shape
        vision = {"patch_size": 4, "num_patches": 4}
        processor = {"image_processor_type": "Siglip2ImageProcessor", "patch_size": 4}
    config = AutoConfig.for_model(
        "siglip2" if naflex else "siglip", text_config=_SMALL | text, vision_config=_SMALL | vision
    )
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def save_first_clip(folder, padding="<|endoftext|>"):
    """In the form of OpenAI's files: a wrong end token, position ids, and a feature extractor."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{one}</w>" for one in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    CLIPTokenizer(vocab=vocabulary, merges=[], pad_token=padding).save_pretrained(folder)
    text = {"vocab_size": len(tokens), "max_position_embeddings": 24}
    text |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    vision = {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("clip", text_config=_SMALL | text, vision_config=_SMALL | vision)
    torch.manual_seed(0)
    model = AutoModel.from_config(config)
    positions = {"text_model.embeddings.position_ids": torch.arange(24)[None]}
    model.save_pretrained(folder, state_dict=model.state_dict() | positions)
    processor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 8, "crop_size": 8}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


class Recipes:
    """`recipes(kind, *overrides)` is a job of a second on two sites."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.encoder = save_encoder(folder / "encoder")
        self.vision_model = save_vision_model(folder / "vit")
        self.two_towers = save_two_towers(folder / "towers")
        self.texts = tiny.save_rows(folder / "texts.jsonl", texts())
        self.images = folder / "images.parquet"
        parquet.write_table(pa.Table.from_pylist(images()), self.images)
        parquet.write_table(pa.Table.from_pylist(outlined()), folder / "outlined.parquet")
        (folder / "patients.csv").write_text(patients_as_csv())
        self.file = tiny.save_recipe(folder, model)
        self._overrides = {
            "instruction": [],
            "vision-language": [
                f"data.path={self.images}",
                f"task.model={self.two_towers}",
                "prompt={words='a', length=4, local_length=[3, 6]}",
            ],
            "text-generation": [
                f"data.path={self.texts}",
                f"synthesis={{pool=30, keep_share=0.4, neighbours=2, embedder='{self.encoder}'}}",
                "task.max_tokens=80",
                "simulation.strong_share=0.5",
                "synthesis.top_k=300",
                "synthesis.top_p=1",
                "synthesis.temperature=5",  # so that the random model ends a text often enough
            ],
            "multi-label": [
                "task={kind='text-classification', multi_label=true}",
                f"data.path={tiny.save_rows(folder / 'coded.jsonl', coded_texts())}",
                f"task.model={self.encoder}",
            ],
            "token-classification": [
                f"data.path={tiny.save_rows(folder / 'tagged.jsonl', tagged())}",
                f"task={{model='{self.encoder}', max_tokens=12}}",  # most rows take two windows
            ],
            "preference": [f"data.path={tiny.save_rows(folder / 'pairs.jsonl', pairs())}"],
            "segmentation": [
                f"task={{kind='{SEGMENTATION}', model='none', side=16}}",
                f"data.path={folder / 'outlined.parquet'}",
            ],
            **{
                name: [
                    "task={kind='table', model='mlp', features=['age', 'weight', 'stage']}",
                    f"task.outcome={outcome}",
                    # So few rows would be lost in a private job's noise.
                    *(f"task.ranges.{n}=[0, 200]" for n in outcome[:1] if name != "table"),
                    f"data.path={folder / 'patients.csv'}",
                ]
                for name, outcome in TABLES.items()
            },
            "text-classification": [f"data.path={self.texts}", f"task.model={self.encoder}"],
            "image-classification": [
                f"data.path={self.images}",
                "task.model=cnn",
                "task.image_size=8",
            ],
        }

    def overrides(self, kind):
        usual = ["partition={kind='iid', sites=2}", "method.name=fedavg", "lora.merge=frozen-a"]
        return [*usual, f"task.kind={kind}", *self._overrides[kind]]

    def __call__(self, kind, *overrides):
        return load_recipe(self.file, [*self.overrides(kind), *overrides])

    def on_points(self, rows, *overrides):
        """Plain SGD on whole batches, which a few lines can reproduce."""
        path = tiny.save_rows(self.folder / f"points-{hash(json.dumps(rows))}.jsonl", rows)
        return self(
            "instruction",
            f"task={{kind='{OWN_TASK}:Points', model='none'}}",
            f"data.path={path}",
            "partition={kind='column', column='site'}",
            "train={optimiser='sgd', learning_rate=0.1, batch_size=1000, clip_norm=1e9}",
            "eval.max_rows=100",
            *overrides,
        )
