"""Lists what programs may rely on, a fact a line. Run it to add the new ones to the record."""

import importlib
import inspect
import os
import re
import subprocess
from functools import cache

from google.protobuf import descriptor_pb2

import gradmesh
from harness import GRADMESH, ROOT

RECORD = ROOT / "tests/frozen/interface.txt"
Field = descriptor_pb2.FieldDescriptorProto


def proto_files():
    for path in sorted(ROOT.glob("proto/gradmesh/v1/*.proto")):
        yield importlib.import_module(f"gradmesh.v1.{path.stem}_pb2").DESCRIPTOR


def facts_of_enum(enum):
    for value in enum.values:
        yield f"enum {enum.full_name}.{value.name} = {value.number}"


def facts_of_message(message):
    rule = importlib.import_module("gradmesh.v1.rules_pb2").rule
    for field in message.fields:
        named = field.message_type or field.enum_type
        kind = named.full_name if named else Field.Type.Name(field.type)[5:].lower()
        yield f"field {field.full_name} = {field.number} {'repeated ' * field.is_repeated}{kind}"
        declared = field.GetOptions().Extensions[rule]
        if declared.HasField("or_else"):
            yield f"default {field.full_name} = {declared.or_else}"
        for choice in declared.one_of.split():
            yield f"choice {field.full_name} {choice}"
    for enum in message.enum_types:
        yield from facts_of_enum(enum)
    for nested in message.nested_types:
        yield from facts_of_message(nested)


def facts_of_protos():
    for file in proto_files():
        for message in file.message_types_by_name.values():
            yield from facts_of_message(message)
        for enum in file.enum_types_by_name.values():
            yield from facts_of_enum(enum)
        for service in file.services_by_name.values():
            for call in service.methods:
                asks = "stream " * call.client_streaming + call.input_type.name
                answers = "stream " * call.server_streaming + call.output_type.name
                yield f"rpc {call.full_name}({asks}) {answers}"


@cache
def help_of(program, *commands):
    return subprocess.check_output([GRADMESH.with_name(program), *commands, "--help"], text=True)


def commands():
    return re.findall(r"^  ([a-z]+)  +[A-Z]", help_of("gradmesh"), re.MULTILINE)


def flags_of(*words):
    return re.findall(r"^ +(?:-\w, +)?(--[\w-]+)", help_of(*words), re.MULTILINE)


def facts_of_programs():
    daemons = [["gradmesh-coordinator"], ["gradmesh-worker"]]
    for words in [*daemons, *(["gradmesh", command] for command in commands())]:
        for flag in flags_of(*words):
            yield f"flag {' '.join(words)} {flag}"


def facts_of_callable(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
        yield f"python {name}({parameter.name}{place})"
        if parameter.default is not parameter.empty:
            yield f"python {name}({parameter.name}={parameter.default!r})"


def facts_of_python():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    for name in gradmesh.__all__:
        value = getattr(gradmesh, name)
        members = {name: value}
        if inspect.isclass(value):
            own = inspect.get_annotations(value) | vars(value)
            members |= {f"{name}.{k}": v for k, v in own.items() if k[0] != "_" or k == "__init__"}
        for member, each in members.items():
            yield f"python {member}"
            if inspect.isfunction(function := getattr(each, "__func__", each)):
                yield from facts_of_callable(member, function)


def metric_names():
    sources = (ROOT / folder / "exporter.cc" for folder in ("coordinator", "worker/daemon"))
    return {
        name for s in sources for name in re.findall(r'samples\.Add\(\s*"(\w+)"', s.read_text())
    }


def current_facts():
    metrics = {f"metric gradmesh_{name}" for name in metric_names()}
    return {*facts_of_protos(), *facts_of_programs(), *facts_of_python(), *metrics}


def recorded_facts():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded_facts() | current_facts())))
