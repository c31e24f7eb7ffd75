"""Small models that each take another way through the rewrites which compile a step."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from export_models import (
    IGNORED,
    PAD,
    ROWS,
    SMALL,
    VOCABULARY,
    Block,
    Case,
    random_ids,
    randomised,
    sentences,
    text,
    xlm_roberta,
)

# From this many classes on, the output layer is fused with its loss.
WORDS = 1024


class Network(nn.Module):
    """Computes the loss `function(self, **inputs)`, with the given modules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, **inputs):
        return {"loss": self.function(self, **inputs)}


def answers():
    """Only every other token has a label, and the first row has none."""
    columns = text()
    labels = [ids.where(torch.arange(len(ids)) % 2 == 1, IGNORED) for ids in columns["labels"]]
    labels[0][:] = IGNORED
    return columns | {"labels": labels}


def pretrained(kind, columns, **settings):
    model = getattr(transformers, kind)
    return Case(randomised(model(model.config_class(**SMALL | settings))), columns)


def decoder():
    settings = {"num_key_value_heads": 2, "attention_dropout": 0.2, "tie_word_embeddings": True}
    return pretrained("LlamaForCausalLM", answers(), vocab_size=WORDS, **settings)


def gpt2_with_dropout():
    return pretrained(
        "GPT2LMHeadModel", answers(), num_hidden_layers=1, bos_token_id=0, eos_token_id=0
    )


def sliding_window():
    """The last token sees only some others, and is read by its index."""
    columns = sentences() | {"labels": torch.randint(3, [ROWS])}
    settings = {"sliding_window": 3, "num_key_value_heads": 1, "num_labels": 3}
    return pretrained("MistralForSequenceClassification", columns, **settings)


def holes_in_the_mask():
    case = xlm_roberta(hidden_dropout=0.2, attention_dropout=0.2)
    for mask in case.columns["attention_mask"]:
        mask[1::3] = 0
    return case


def padded_ahead():
    """All rows are stored at one length, which is also the width of the model."""
    case = xlm_roberta(hidden_dropout=0.2, attention_dropout=0.2)
    for name, fill in {"input_ids": PAD, "attention_mask": 0}.items():
        rows = [F.pad(row, (0, 16 - len(row)), value=fill) for row in case.columns[name]]
        case.columns[name] = torch.stack(rows)
    return case


def shifted_logits():
    def loss(self, input_ids):
        x = self.embedding(input_ids)
        heads = self.mix(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(x + mixed)[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten(), ignore_index=PAD)

    parts = {"mix": nn.Linear(8, 24), "head": nn.Linear(8, WORDS)}
    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 8), **parts)
    return Case(module, {"input_ids": text()["input_ids"]})


def masked_mean():
    """PyTorch's own encoder puts the positions before the rows."""

    def loss(self, input_ids, target):
        is_real = input_ids != PAD
        x = self.layer(self.embedding(input_ids).transpose(0, 1), src_key_padding_mask=~is_real)
        mean = (x.transpose(0, 1) * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        return F.mse_loss(mean, target)

    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2)
    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 8), layer=layer)
    return Case(module, {"input_ids": sentences()["input_ids"], "target": torch.randn(ROWS, 8)})


def translation():
    columns = sentences() | {"labels": [random_ids(2 + row % 4) for row in range(ROWS)]}
    sizes = {
        f"{side}coder_{name}": size
        for side in ("en", "de")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 12}.items()
    }
    return pretrained("BartForConditionalGeneration", columns, attention_dropout=0.2, **sizes)


def learned_bias():
    """The mask has a gradient, and the queries of a batch fill more than one block."""
    length = 420

    def loss(self, x):
        heads = self.mix(x).unflatten(2, (2, 3)).transpose(1, 2)
        bias = self.bias(x) - self.bias(x).mT
        rate = 0.2 * self.training
        mixed = F.scaled_dot_product_attention(heads, heads, heads, bias[:, None], rate)
        return mixed.square().mean((1, 2, 3))

    module = Network(loss, mix=nn.Linear(2, 6), bias=nn.Linear(2, 1))
    return Case(module, {"x": torch.randn(ROWS, length, 2)})


def many_chunks():
    """The losses are scaled after the cross-entropy, so its gradient is not known ahead."""

    def loss(self, x, labels):
        logits = self.head(self.first(x)).flatten(0, 1)
        losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).mean(1).sqrt()

    module = Network(loss, first=nn.Linear(3, 4), head=nn.Linear(4, 16 * WORDS))
    return Case(module, {"x": torch.randn(ROWS, 50, 3), "labels": random_ids(ROWS, 50)})


def residual_network():
    def loss(self, images, labels):
        return F.cross_entropy(self.layers(images).view(len(images), -1), labels)

    layers = nn.Sequential(nn.Conv2d(3, 32, 3), Block(32, 33, 2), nn.Conv2d(33, 32, (1, 2)))
    columns = {"images": torch.randn(ROWS, 3, 6, 7), "labels": torch.randint(9, [ROWS])}
    return Case(Network(loss, layers=layers), columns)


def shared_norm():
    """One norm is called twice, and a view meets the strides of a convolution."""

    def loss(self, images):
        first, second = self.conv(images), self.conv(images + 1)
        both = F.relu(self.norm(first) + self.norm(second))
        return (both.view_as(images.flatten(1)) - images.flatten(1)).square().mean(1)

    module = Network(loss, conv=nn.Conv2d(3, 3, 3, padding=1), norm=nn.BatchNorm2d(3))
    return Case(module, {"images": torch.randn(ROWS, 3, 4, 4)})


def detached_branch():
    """A backward pass through the quotient would divide zero by zero."""

    def loss(self, x):
        y = self.first(x).tanh()
        ratio = (y / (y - y)).detach()
        return (y * ratio.nan_to_num(0, 1, 2)).sum(1)

    return Case(Network(loss, first=nn.Linear(3, 4)), {"x": torch.randn(ROWS, 3)})


def every_row_operator():
    def loss(self, x, flags):
        y = F.dropout(F.gelu(self.norm(self.first(x))), 0.3, self.training)
        a, b, c = y.chunk(3, dim=1)
        a = torch.where(flags > 0, F.silu(a), F.leaky_relu(b, 0.2)) / (2 + c.tanh())
        b = (1 - b.sigmoid()).sqrt() - 0.5 * c.abs().neg().exp() + (1 + a.square()).rsqrt()
        c = F.gelu(c, approximate="tanh").masked_fill(flags > 0, 0.5) ** 3
        stack = self.rms(torch.stack([a, b, c.relu()], 1))
        mixed = (stack @ stack.mT).flatten(1)[:, [1, 2, 5]] + stack.mean(1)[:, 1:]
        return F.binary_cross_entropy_with_logits(mixed, flags[:, :3].float())

    parts = {"first": nn.Linear(5, 12), "norm": nn.LayerNorm(12), "rms": nn.RMSNorm(4)}
    columns = {"x": torch.randn(ROWS, 5), "flags": torch.randint(2, [ROWS, 4])}
    return Case(Network(loss, **parts), columns)
