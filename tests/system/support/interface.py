"""Lists what programs and stored data rely on, a fact a line. Run it to record the new facts.

The interface is what the user documentation shows: commands, flags, metrics, Python names, the
services and messages that it names, and all that those messages hold. docs/formats.md names each
stored message, and so brings in its fields. A recorded fact stays guarded even if the documentation
stops showing it.

Neither the wire format nor JSON has the name of an inner message or enum, so that name is free to
change. The record refers to one by a path of fields, such as `Job.progress`.
"""

import importlib
import inspect
import os
import re
import subprocess
from collections import deque
from functools import cache

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import gradmesh
from gradmesh.v1.rules_pb2 import rule
from harness import GRADMESH, ROOT
from manual import USER_PAGES, blocks, code_spans, value_of

RECORD = ROOT / "tests/frozen/interface.txt"
DAEMONS = ["gradmesh-coordinator", "gradmesh-worker"]


def recorded_facts():
    return set(RECORD.read_text().splitlines())


def proto_files():
    for path in sorted(ROOT.glob("proto/gradmesh/v1/*.proto")):
        yield importlib.import_module(f"gradmesh.v1.{path.stem}_pb2").DESCRIPTOR


def type_of(field):
    """Returns the message or enum of a field's values, or None if they are scalars."""
    return value_of(field).message_type or value_of(field).enum_type


def types_by_path(calls, spans):
    """Returns {path: message or enum} for the record's paths, and for all that users can reach."""
    messages = {n: m for file in proto_files() for n, m in file.message_types_by_name.items()}

    def resolve(path):
        holder, _, name = path.rpartition(".")
        if not holder:
            return messages.get(name)
        field = getattr(resolve(holder), "fields_by_name", {}).get(name)
        return field and type_of(field)

    recorded = re.findall(r"^(?:field|enum) (\S+)\.\w+ =", RECORD.read_text(), re.MULTILINE)
    types = {path: found for path in sorted(set(recorded)) if (found := resolve(path))}
    named = {span.partition(".")[0] for span in spans}
    named |= {message.name for call in calls for message in (call.input_type, call.output_type)}
    # Breadth first, so that a type that the record lacks gets its shortest path.
    pending = deque([*types.items(), *((n, messages[n]) for n in sorted(named & set(messages)))])
    while pending:
        path, found = pending.popleft()
        if found not in types.values():
            types[path] = found
        if path in types and isinstance(found, Descriptor):
            inner = ((f"{path}.{field.name}", type_of(field)) for field in found.fields)
            pending += [(at, each) for at, each in inner if each and at not in types and ours(each)]
    return types


def ours(found):
    return found.file.package == "gradmesh.v1"


def kind_of(path, field, types):
    """Describes a field's type. A message or an enum that is listed elsewhere is given by path."""
    value, found = value_of(field), type_of(field)
    kind = FieldDescriptorProto.Type.Name(value.type).removeprefix("TYPE_").lower()
    if found and path not in types:
        kind += " " + next((at for at, each in types.items() if each is found), found.full_name)
    if value is not field:
        return f"map from {kind_of('', field.message_type.fields_by_name['key'], {})} to {kind}"
    return "repeated " * field.is_repeated + kind


def facts_of_protos():
    spans = {span for page in USER_PAGES for span in code_spans(page.read_text())}
    services = [service for file in proto_files() for service in file.services_by_name.values()]
    calls = [call for service in services if service.full_name in spans for call in service.methods]
    for call in calls:
        asks = "stream " * call.client_streaming + call.input_type.name
        answers = "stream " * call.server_streaming + call.output_type.name
        yield f"rpc {call.full_name}({asks}) {answers}"
    types = types_by_path(calls, spans)
    for holder, found in types.items():
        if not isinstance(found, Descriptor):
            yield from (f"enum {holder}.{value.name} = {value.number}" for value in found.values)
            continue
        for field in found.fields:
            path, declared = f"{holder}.{field.name}", field.GetOptions().Extensions[rule]
            yield f"field {path} = {field.number} {kind_of(path, field, types)}"
            yield from (f"choice {path} {choice}" for choice in declared.one_of.split())
            if declared.HasField("or_else"):
                yield f"default {path} = {declared.or_else}".rstrip()


@cache
def help_of(program, *commands):
    return subprocess.check_output([GRADMESH.with_name(program), *commands, "--help"], text=True)


def commands():
    return re.findall(r"^  ([a-z]+)  +[A-Z]", help_of("gradmesh"), re.MULTILINE)


def flags_of(*words):
    return re.findall(r"^ +(?:-\w, +)?(--[\w-]+)", help_of(*words), re.MULTILINE)


def facts_of_programs():
    """Yields every command and flag, since test_docs.py demands that each is documented."""
    for words in [*([daemon] for daemon in DAEMONS), *(["gradmesh", name] for name in commands())]:
        yield f"command {' '.join(words)}"
        yield from (f"flag {' '.join(words)} {f}" for f in flags_of(*words) if f != "--help")


def metric_names():
    sources = [*ROOT.glob("coordinator/**/*.cc"), *ROOT.glob("worker/daemon/**/*.cc")]
    return {
        name for s in sources for name in re.findall(r'samples\.Add\(\s*"(\w+)"', s.read_text())
    }


def python_members():
    """Yields each public name of the package, its value, and whether a user's page shows it."""
    os.environ.setdefault("KERAS_BACKEND", "torch")
    texts = [page.read_text() for page in USER_PAGES]
    pages = ["\n".join(code_spans(text) + blocks(text, "python")) for text in texts]
    public = {name: getattr(gradmesh, name) for name in gradmesh.__all__}

    def shows(*patterns):
        return any(all(re.search(rf"\b{each}", page) for each in patterns) for page in pages)

    for name, value in public.items():
        yield name, value, shows(rf"{name}\b")
        if not inspect.isclass(value):
            continue
        # A page may also reach a member through a call, as in `export_torch(...).save`.
        makers = [n for n, f in public.items() if inspect.get_annotations(f).get("return") is value]
        for key, member in (inspect.get_annotations(value) | vars(value)).items():
            if key == "__init__":
                yield f"{name}.{key}", member, shows(rf"{name}\(")
            elif not key.startswith("_"):
                is_called = any(shows(rf"{maker}\(.*\)\.{key}\b") for maker in makers)
                yield f"{name}.{key}", member, is_called or shows(rf"{name}\b", rf"{key}\b")


def facts_of_member(name, member):
    yield f"python {name}"
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return
    position = 0
    for parameter in inspect.signature(function).parameters.values():
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
        position += bool(place)
        if parameter.name not in ("self", "cls"):
            yield f"python {name}({parameter.name}{place})"
        if parameter.default is not parameter.empty:
            yield f"python {name}({parameter.name}={parameter.default!r})"


def current_facts():
    """Returns the facts that belong in the record, and the others that are true too."""
    shown = {*facts_of_protos(), *facts_of_programs()}
    shown |= {f"metric gradmesh_{name}" for name in metric_names()}
    others = set()
    for name, member, is_shown in python_members():
        (shown if is_shown else others).update(facts_of_member(name, member))
    return shown, others


if __name__ == "__main__":
    facts = recorded_facts() | current_facts()[0]
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
