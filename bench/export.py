"""Times export_torch on base-sized models of transformers, with random weights and one thread."""

import argparse
import time
from collections.abc import Callable

import torch
import transformers

import gradmesh

type Subject = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def text_model(module: torch.nn.Module, predicts_tokens: bool) -> Subject:
    ids = torch.randint(3, 1000, (2, 16))
    labels = ids if predicts_tokens else torch.arange(2)
    return module, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def image_model(kind: str, **settings: object) -> Subject:
    config = transformers.AutoConfig.for_model(kind, **settings)
    module = transformers.AutoModelForImageClassification.from_config(config)
    return module, {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.arange(2)}


def bert_base() -> Subject:
    config = transformers.AutoConfig.for_model("bert")
    return text_model(transformers.AutoModelForSequenceClassification.from_config(config), False)


def llama_12_layers() -> Subject:
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=12, **sizes)
    return text_model(transformers.AutoModelForCausalLM.from_config(config), True)


MODELS: dict[str, Callable[[], Subject]] = {
    "bert-base": bert_base,
    "llama-12-layers": llama_12_layers,
    "resnet-50": lambda: image_model("resnet"),
    "vit-base": lambda: image_model("vit"),
    "swin-base": lambda: image_model(
        "swin", embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32], drop_path_rate=0.0
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.export", description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODELS, help="default: all")
    names = parser.parse_args().models or MODELS
    torch.set_num_threads(1)
    for name in names:
        torch.manual_seed(0)
        module, example = MODELS[name]()
        start = time.process_time()
        nodes = len(gradmesh.export_torch(module, example).program.graph.nodes)
        print(f"{name}: {time.process_time() - start:.1f} CPU seconds, {nodes} nodes", flush=True)


if __name__ == "__main__":
    main()
