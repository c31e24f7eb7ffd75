"""Jobs with the layers that the reference cases lack, wide enough for a GPU's fused kernels."""

import numpy as np

from inputs import write_jsonl
from jobs import ID, layer, loss, make_job

WORDS, WIDTH, TAGS = 24, 32, 4
ROWS, BATCH_SIZE = 39, 16


def tagging_job(folder, layers, **loss_options):
    """Tags words. The layers read `table`, whose rows differ in length and have masked gaps."""
    random = np.random.default_rng(0)
    words = [random.integers(1, WORDS, size=length) for length in random.integers(1, 22, size=ROWS)]
    for row in words[::3]:
        row[2:-1:4] = 0
    write_jsonl(folder / "train.jsonl", {"words": words, "y": [row % TAGS for row in words]})
    spread = {"random_normal": {"stddev": 1}}
    table = layer("embedding", "table", "words", output_dim=WIDTH, mask_zero=True)
    table["embedding"]["embeddings_initializer"] = spread
    return make_job(
        {"words": ID, "y": ID},
        [table, *layers, layer("dense", "out", layers[-1]["name"], units=TAGS)],
        [loss("sparse_categorical_crossentropy", "out", from_logits=True, **loss_options)],
        data={"eval": "train.jsonl"},
        optimizer={"sgd": {"learning_rate": 0.1, "momentum": 0.9}},
        train={"batch_size": BATCH_SIZE, "epochs": 3},
    )


def heads(name, *inputs, **options):
    return layer("multi_head_attention", name, *inputs, num_heads=2, key_dim=16, **options)


def attention(folder):
    """No path leads around the attention, so the loss falls only if its gradients are right."""
    return tagging_job(
        folder,
        [
            heads("causal", "table", use_causal_mask=True),
            layer("layer_normalization", "norm", "causal"),
            heads("across", "table", "norm"),
        ],
    )


def dropout(folder):
    return tagging_job(
        folder,
        [
            layer("dropout", "drop", "table", rate=0.3),
            heads("heads", "drop", dropout=0.2),
            layer("add", "sum", "heads", "drop"),
        ],
    )


def masked_gru(folder):
    return tagging_job(
        folder,
        [
            layer("gru", "gru", "table", units=WIDTH, return_sequences=True),
            layer("bidirectional", "both", "gru", gru={"units": 16, "return_sequences": True}),
            layer("lstm", "lstm", "both", units=WIDTH, return_sequences=True),
        ],
    )


def padded_windows(folder):
    """The windows reach into the padding, which must not count, and neither must the last tag."""
    window = {"padding": "same", "strides": 1}
    return tagging_job(
        folder,
        [
            layer("conv1d", "conv", "table", filters=WIDTH, kernel_size=3, **window),
            layer("average_pooling1d", "pool", "conv", pool_size=3, **window),
        ],
        ignore_class=TAGS - 1,
    )
