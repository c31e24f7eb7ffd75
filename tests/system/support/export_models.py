"""Small PyTorch models as users write them, with data, and their training in both systems."""

import copy
from dataclasses import dataclass, field
from itertools import cycle, islice
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import gradmesh
from inputs import write_jsonl
from jobs import split

VOCABULARY = 41
PAD = 1
IGNORED = -100
PAD_VALUES = {"input_ids": PAD, "labels": IGNORED}
# In batches of 6, the last has fewer rows than the mesh has ranks, and the second has length 1.
LENGTHS = [9, 4, 7, 2, 9, 5, 1, 1, 1, 1, 1, 1, 3, 8, 6]
ROWS = len(LENGTHS)
BATCH_SIZE = 6
MESH = ("--mesh", "data=2,model=2")
BY_OUTPUTS, BY_INPUTS = ["model", "unsharded"], ["unsharded", "model"]
OVER_ALL = ["data+model", "unsharded"]
SMALL = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 16,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": PAD,
}


class Call(nn.Module):
    """Computes `function(self, x)`, with the given modules and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Buffer(part) if type(part) is torch.Tensor else part)

    def forward(self, x):
        return self.function(self, x)


@dataclass
class Case:
    module: nn.Module
    # Maps each input's name to its rows, which are tensors.
    columns: dict
    # Maps a use in the plan, such as GATHER, to {expression: dims} of the variables sharded so.
    splits: dict = field(default_factory=dict)
    output: str = "loss"
    # The eager reference runs padded batches, so the job must too if that changes the result.
    sees_padding: bool = False

    def batch(self, rows):
        return {
            name: pad_sequence(column[rows], True, PAD_VALUES.get(name, 0))
            if isinstance(column, list)
            else column[rows]
            for name, column in self.columns.items()
        }

    def export(self, directory, **options):
        """The example has other rows, and another length, than any batch."""
        self.exported = gradmesh.export_torch(self.module, self.batch(slice(1, 3)), **options)
        self.model = self.exported.save(directory)
        self.data = write_jsonl(directory / "rows.jsonl", self.columns)
        return self

    def job(self, steps, batch_size=BATCH_SIZE, is_split=False, **sgd):
        features = {
            name: {"number": {}}
            if column[0].is_floating_point()
            else {"id": {"pad_value": PAD_VALUES.get(name, 0)}}
            for name, column in self.columns.items()
        }
        layout = {name: dims for each in self.splits.values() for name, dims in each.items()}
        return {
            "data": {"train": self.data, "eval": self.data, "shuffle": False, "features": features}
            | ({"mask_padding": False} if self.sees_padding else {}),
            "model": self.model,
            "losses": [{"output": self.output}],
            "optimizer": {"convention": "torch", "sgd": sgd},
            "train": {"batch_size": batch_size, "steps": steps},
            "eval": {"batch_size": ROWS, "every_steps": steps},
            "layout": split(layout) if is_split else {},
        }

    def loss(self, module, rows):
        result = module(**self.batch(rows))
        return (result if self.output == "output" else result[self.output]).mean()

    def train_eagerly(self, steps, batch_size=BATCH_SIZE, *, learning_rate, momentum=0):
        module = copy.deepcopy(self.module)
        module = module if module.training else module.train()
        optimizer = torch.optim.SGD(module.parameters(), learning_rate, momentum)
        losses = []
        for start in islice(cycle(range(0, ROWS, batch_size)), steps):
            optimizer.zero_grad()
            loss = self.loss(module, slice(start, start + batch_size))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return SimpleNamespace(
            losses=losses,
            evaluation={"loss": self.loss(module.eval(), slice(ROWS)).item()},
            weights={name: tensor.numpy() for name, tensor in module.state_dict().items()},
            gradients={
                name: np.zeros(each.shape) if each.grad is None else each.grad.to_dense().numpy()
                for name, each in module.named_parameters()
            },
        )


def randomised(module):
    """Biases of 0, scales of 1 and tiny weights would let mistakes pass."""
    for name, parameter in module.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        nn.init.normal_(parameter, mean=float(is_scale), std=0.25)
    return module


def random_ids(*shape):
    return torch.randint(PAD + 1, VOCABULARY, shape)


def sentences():
    ids = [random_ids(length) for length in LENGTHS]
    return {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids))}


def text():
    """Each row has a token to predict, which a row of one token would not."""
    ids = [random_ids(length + 1) for length in LENGTHS]
    return {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids)), "labels": ids}


def xlm_roberta(hidden_dropout=0.0, attention_dropout=0.0):
    config = transformers.XLMRobertaConfig(
        **SMALL,
        num_labels=3,
        hidden_dropout_prob=hidden_dropout,
        attention_probs_dropout_prob=attention_dropout,
    )
    return Case(
        # from_pretrained returns a model in evaluation mode too.
        randomised(transformers.XLMRobertaForSequenceClassification(config)).eval(),
        sentences() | {"labels": torch.randint(3, [ROWS])},
        {
            "TENSOR_PARALLEL": {
                r".*\.(query|key|value|intermediate\.dense)\.weight": BY_OUTPUTS,
                r".*\.output\.dense\.weight": BY_INPUTS,
            },
            "ROUTE": {r".*\.(word|position)_embeddings\.weight": OVER_ALL},
            "GATHER": {r"classifier\.dense\.weight": ["data", "unsharded"]},
        },
    )


def gpt2():
    config = transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)
    config.update({"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0})
    return Case(
        randomised(transformers.GPT2LMHeadModel(config)),
        text(),
        {
            # GPT-2's weights are [in, out].
            "TENSOR_PARALLEL": {
                r".*\.mlp\.c_fc\.weight": BY_INPUTS,
                r".*\.mlp\.c_proj\.weight": BY_OUTPUTS,
            },
            "ROUTE": {r".*\.wpe\.weight": OVER_ALL},
            "GATHER": {r".*\.(wte|c_attn)\.weight": OVER_ALL},
        },
    )


def llama():
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2)
    return Case(
        randomised(transformers.LlamaForCausalLM(config)),
        text(),
        {
            "TENSOR_PARALLEL": {
                r".*\.(q|k|v|gate|up)_proj\.weight": BY_OUTPUTS,
                r".*\.(o|down)_proj\.weight": BY_INPUTS,
                r"lm_head\.weight": BY_OUTPUTS,
            },
            "ROUTE": {r".*\.embed_tokens\.weight": OVER_ALL},
        },
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        identity = self.downsample(x)
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
        )
        self.blocks = nn.Sequential(Block(4, 4, 1), Block(4, 6, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(6, 3)

    def forward(self, images, labels):
        logits = self.fc(self.pool(self.blocks(self.stem(images))).squeeze())
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def resnet():
    return Case(
        randomised(ResNet()),
        {"images": torch.randn(ROWS, 3, 10, 10), "labels": torch.randint(3, [ROWS])},
        {
            "GATHER": {
                r".*\.conv\d\.weight": ["model", "data", "unsharded", "unsharded"],
                r".*\.bn2\.(weight|running_var)": ["data+model"],
            }
        },
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 6, padding_idx=PAD)
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(10, 7)
        self.tags = nn.Linear(7, 4)

    def forward(self, input_ids, labels):
        x, (hidden, cell) = self.lstm(self.embedding(input_ids))
        start = torch.cat([hidden[-1], cell[0, :, :2]], dim=1).unsqueeze(0)
        x, _ = self.gru(x.transpose(0, 1), start)
        return {"loss": F.cross_entropy(self.tags(x).permute(1, 2, 0), labels)}


def lstm():
    return Case(
        randomised(Tagger()),
        {
            "input_ids": sentences()["input_ids"],
            "labels": [torch.randint(4, [length]) for length in LENGTHS],
        },
        {
            "ROUTE": {r"embedding\.weight": OVER_ALL},
            "GATHER": {r".*\.weight_.*": ["data", "model"]},
        },
        sees_padding=True,
    )


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 4))
        self.user = nn.Embedding(VOCABULARY, 4, sparse=True)
        self.weighted = nn.EmbeddingBag(VOCABULARY, 4, mode="sum", sparse=True)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(VOCABULARY, 4, mode=mode, padding_idx=PAD) for mode in ("mean", "max")
        )
        self.top = nn.Sequential(nn.Linear(14, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, dense, user, input_ids, items, shares, clicked):
        x = self.bottom(dense)
        vectors = [x, self.user(user), self.weighted(items, per_sample_weights=shares)]
        vectors = torch.stack(vectors + [bag(input_ids) for bag in self.bags], dim=1)
        first, second = torch.triu_indices(5, 5, offset=1)
        pairs = torch.bmm(vectors, vectors.transpose(1, 2))[:, first, second]
        logits = self.top(torch.cat([x, pairs], dim=1)).squeeze(1)
        return {"loss": F.binary_cross_entropy_with_logits(logits, clicked)}


def dlrm():
    bags = sentences()["input_ids"]
    bags[3][:] = PAD
    return Case(
        randomised(Dlrm()),
        {
            "dense": torch.randn(ROWS, 5),
            "user": random_ids(ROWS),
            "input_ids": bags,
            "items": random_ids(ROWS, 3),
            "shares": torch.rand(ROWS, 3),
            "clicked": torch.randint(2, [ROWS]).float(),
        },
        {
            "ROUTE": {r"(user|weighted|bags\.\d)\.weight": OVER_ALL},
            "TENSOR_PARALLEL": {r"top\.0\.weight": BY_OUTPUTS, r"top\.2\.weight": BY_INPUTS},
        },
    )


def assert_gradients(result, case, want, rate):
    """Infers gradients from one step of SGD, whose large rate lifts them above the rounding."""
    # Where a gradient is zero, as that of a key's bias is, PyTorch's too is only rounding.
    rounding = np.finfo(np.float32).eps * max(np.abs(g).max() for g in want.gradients.values())
    for name, parameter in case.module.named_parameters():
        got = (parameter.detach().numpy() - result.weights[name]) / rate
        tolerance = 1e-4 * np.abs(want.gradients[name]).max() + rounding
        np.testing.assert_allclose(got, want.gradients[name], rtol=0, atol=tolerance, err_msg=name)
