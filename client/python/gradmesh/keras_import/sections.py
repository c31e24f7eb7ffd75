"""Derives a job's features, and merges the user's sections into those derived from the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradmesh.keras_import import internals
from gradmesh.keras_import.losses import label_feature
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.v1.job_pb2 import JobSpec, LossSpec


def input_features(network: Network, review: Review) -> Options:
    features: Options = {}
    for name, tensor in network.inputs.items():
        if getattr(internals.producer_of(tensor).operation, "optional", False):
            review.about(f'input "{name}"').refuse("optional=True is not supported")
        kind = "sparse" if tensor.sparse else "id" if name in network.id_inputs else "number"
        features[name] = {kind: {}}
    return features


def combine(derived: Options, given: Mapping[str, Any], network: Network) -> Options:
    """Returns the job's sections, with the user's `given` merged into `derived`.

    `derived` has features only for the model's inputs. Those for labels, sample weights and masks
    are added here.
    """
    given = dict(given)
    losses = merge_losses(derived["losses"], given.pop("losses", []))
    features = dict(derived["data"]["features"])
    for loss in losses:
        features.setdefault(loss["label"], label_feature(loss))
        for key in loss.keys() & {"sample_weight", "mask"}:
            features.setdefault(loss[key], {"number": {}})
    derived = derived | {"losses": losses, "data": {"features": features}}
    job: Options = merge(derived, given, JobSpec.DESCRIPTOR)

    # A variable belongs to the first group that matches, so the frozen group goes first.
    if "groups" in derived["optimizer"] and (given.get("optimizer") or {}).get("groups"):
        job["optimizer"]["groups"] = [*derived["optimizer"]["groups"], *job["optimizer"]["groups"]]
    for name, tensor in network.inputs.items():
        feature = job.get("data", {}).get("features", {}).get(name)
        # Without an explicit size, the engine would derive one from the largest index in the data.
        if isinstance(feature, Mapping) and feature.get("sparse") == {}:
            job["data"]["features"][name] = {**feature, "sparse": {"size": tensor.shape[-1]}}
    return job


def merge_losses(derived: list[Options], given: Any) -> list[Options]:
    if not isinstance(given, Sequence) or not all(isinstance(item, Mapping) for item in given):
        raise TypeError(f'losses must be a list such as [{{"label": "y"}}], but found {given!r}')
    outputs = [loss["output"] for loss in derived]
    losses = list(derived)
    for position, item in enumerate(given):
        output = item.get("output", outputs[position] if position < len(outputs) else None)
        if output not in outputs:
            raise ValueError(f"losses[{position}] fits none of the model's outputs, {outputs}")
        index = outputs.index(output)
        losses[index] = merge(losses[index], item, LossSpec.DESCRIPTOR)
    return losses


def merge(derived: Any, given: Any, message: Any) -> Any:
    """Merges mappings at any depth. None removes a key, and a oneof field replaces the others."""
    if not (isinstance(derived, Mapping) and isinstance(given, Mapping) and message):
        return given
    merged = dict(derived)
    is_map = message.GetOptions().map_entry
    for key, value in given.items():
        field = message.fields_by_name.get("value" if is_map else key)
        old = merged.get(key)
        for rival in field.containing_oneof.fields if field and field.containing_oneof else []:
            merged.pop(rival.name, None)
        merged[key] = merge(old, value, field and field.message_type)
    return {key: value for key, value in merged.items() if value is not None}
