"""A script that prints, as JSON, the interfaces of the Headrace that its interpreter has.

python introspect.py commands|python-names|local-job
python introspect.py parse '[["serve", "--port=80", "s3://a/b"]]'
"""

import dataclasses
import enum
import inspect
import json
import os
import sys
import typing

import typer.main

import headrace
from headrace.cli import app


def parameters(command):
    """Names each parameter as a caller does: an option by its flags, an argument by its place."""
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p not in arguments]
    named = {f"argument {place}": p for place, p in enumerate(arguments, 1)}
    return named | {flag: p for p in options for flag in [*p.opts, *p.secondary_opts]}


def describe_type(annotation):
    if typing.get_origin(annotation) is list:
        return describe_type(*typing.get_args(annotation))
    if typing.get_origin(annotation) is typing.Literal:
        return {"choices": typing.get_args(annotation)}
    if issubclass(annotation, enum.Enum):
        return {"choices": [member.value for member in annotation]}
    return {"type": annotation.__name__}


def describe_parameter(name, parameter):
    facts = describe_type(parameter.type_descriptor.annotation)
    if not parameter.required:
        facts["default"] = parameter.default
    # These are recorded only where they hold, so that gaining one is an addition.
    abilities = {
        "repeatable": parameter.multiple or parameter.nargs == -1,
        "negates": name in parameter.secondary_opts,
        "variable": parameter.envvar,
    }
    return facts | {ability: value for ability, value in abilities.items() if value}


def commands(command=None, path="headrace"):
    command = command or typer.main.get_command(app)
    named = parameters(command)
    bounds = {name: [p.min, p.max] for name, p in named.items()}
    found = {
        path: {
            "parameters": {name: describe_parameter(name, p) for name, p in named.items()},
            "required": [name for name, p in named.items() if p.required],
            "ranges": {name: ends for name, ends in bounds.items() if ends != [None, None]},
        }
    }
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


def parse(lines):
    """Gives the values that each command line's parameters take, without running the command."""
    parsed = []
    for words in json.loads(lines):
        command, rest = typer.main.get_command(app), list(words)
        while hasattr(command, "commands"):
            command = command.commands[rest.pop(0)]
        values = command.make_context("headrace", rest).params
        given = {name: values[p.name] for name, p in parameters(command).items()}
        parsed.append({"line": words, "values": {k: v for k, v in given.items() if v}})
    return parsed


def describe_signature(function):
    described = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        facts = {} if parameter.kind is parameter.KEYWORD_ONLY else {"place": place}
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        described[parameter.name] = facts
    return described


def python_names():
    client = headrace.JobClient
    methods = ["__init__", *(name for name in dir(client) if not name.startswith("_"))]
    fields = dataclasses.fields(headrace.JobStatus)
    return {
        "__all__": list(headrace.__all__),
        "JobClient": {name: describe_signature(getattr(client, name)) for name in methods},
        "JobStatus": {field.name: {"place": place} for place, field in enumerate(fields)},
        "HeadraceError": [base.__name__ for base in headrace.HeadraceError.__mro__],
        "BadInput": [base.__name__ for base in headrace.BadInput.__mro__],
    }


def local_job():
    def train(code):
        import os
        import sys

        print("rank", os.environ["JAX_PROCESS_ID"], "of", os.environ["JAX_NUM_PROCESSES"])
        sys.exit(code)

    client, ended = headrace.JobClient(local=True), {}
    for name, code in [("succeeds", 0), ("fails", 3)]:
        client.submit(train, args=[code], nodes=1, runtime="jax-distributed", name=name)
        status = client.wait(name, timeout_s=120)
        ended[name] = {"status": dataclasses.asdict(status), "logs": client.logs(name)}
        client.delete(name)
    return ended


if __name__ == "__main__":
    report = globals()[sys.argv[1].replace("-", "_")]
    print(json.dumps(report(*sys.argv[2:]), default=os.fspath))
