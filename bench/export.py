"""Times export_torch on base-sized models of transformers, with random weights and one thread."""

import argparse
import time
from collections.abc import Callable

import torch
import transformers

import gradmesh

type Subject = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def build(head: str, kind: str, **settings: object) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(kind, **settings)
    module: torch.nn.Module = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return module


def text_model(head: str, kind: str, **settings: object) -> Subject:
    ids = torch.randint(3, 1000, (2, 16))
    labels = ids if head == "CausalLM" else torch.arange(2)
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return build(head, kind, **settings), example


def image_model(kind: str, **settings: object) -> Subject:
    example = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.arange(2)}
    return build("ImageClassification", kind, **settings), example


WIDTH_OF_BERT = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
MODELS: dict[str, Callable[[], Subject]] = {
    "bert-base": lambda: text_model("SequenceClassification", "bert"),
    "llama-12-layers": lambda: text_model(
        "CausalLM", "llama", num_hidden_layers=12, **WIDTH_OF_BERT
    ),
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
