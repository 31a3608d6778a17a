"""Sizes of real models, to build with random weights where there is no network."""

# Of Llama models. The last four are SmolLM2's smallest, Llama 3.2's, and the two Salamandra models.
SHAPE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49_152),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "2b": (2048, 5440, 24, 16, 16, 256_000),
    "7b": (4096, 11_008, 32, 32, 8, 256_000),
}
