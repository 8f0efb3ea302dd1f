"""Turns a Python function into a TrainJob's command, sent as source with JSON arguments."""

import ast
import builtins
import dis
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from headrace.training.runtimes.read import Runtime
from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.parse.merge import env_items

MAX_PROGRAM_BYTES = 100_000  # Linux holds 128 KiB in one variable
_VARIABLE = "HEADRACE_PROGRAM"
# linecache gives tracebacks their lines, but the interpreter's own printer does not ask it.
_LOADER = (
    "import linecache, os, sys, traceback; sys.excepthook = traceback.print_exception; "
    f"text = os.environ['{_VARIABLE}']; "
    "linecache.cache['job.py'] = (len(text), None, text.splitlines(True), 'job.py'); "
    "exec(compile(text, 'job.py', 'exec'))"
)


def program_for(
    function: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str:
    """Returns the source of a program that calls the function."""
    try:
        arguments = json.dumps([list(args), dict(kwargs)])
    except (TypeError, ValueError) as error:
        raise BadInput(f"the arguments must be what JSON can hold: {error}") from None
    source = _source(function)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise BadInput(f"{function.__name__} cannot take these arguments: {error}") from None
    program = (
        f"{source}\n"
        f"_args, _kwargs = __import__('json').loads({arguments!r})\n"
        f"{function.__name__}(*_args, **_kwargs)\n"
    )
    if len(program.encode()) > MAX_PROGRAM_BYTES:
        raise BadInput(
            f"the function and its arguments are past the limit of {MAX_PROGRAM_BYTES:,} bytes"
        )
    return program


def trainer_for(program: str, env: Mapping[str, str], runtime: Runtime, python: str) -> Object:
    """Returns the `command`, `args` and `env` of a trainer that runs the program on a runtime."""
    values = {_VARIABLE: program, **env}
    launcher = []
    if runtime.framework == "torch":
        launcher = [python, "-m", "torch.distributed.run", "--no-python"]
    elif mpi := runtime.ml_policy.mpi:
        launcher = ["mpirun"]
        if mpi.mpi_implementation == "OpenMPI":  # the others pass on every variable unasked
            launcher += [word for name in values for word in ("-x", name)]
    return {
        "command": [*launcher, python, "-c", _LOADER],
        "args": [],  # the runtime's are for its own command
        "env": env_items({name: str(value).replace("$", "$$") for name, value in values.items()}),
    }


def _source(function: Callable[..., object]) -> str:
    """Returns the function's source, and refuses one that uses names from outside itself."""
    try:
        text = inspect.getsource(function)
        # Dedenting the text would also dedent the strings in it.
        nested = text[:1].isspace()
        node = ast.parse(f"if True:\n{text}" if nested else text).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
    except (OSError, TypeError, SyntaxError):
        node = ast.Pass()
    is_plain_function = inspect.isfunction(function) and not inspect.isgeneratorfunction(function)
    if (
        not is_plain_function
        or not isinstance(node, ast.FunctionDef)
        or node.name != function.__name__
    ):
        raise BadInput("the function must be a plain `def` whose source is in a file or a notebook")
    source = f"from __future__ import annotations\n{ast.unparse(node)}"
    used = set(_outside_names(compile(source, "job.py", "exec")))
    if outside := sorted(used - {node.name, *vars(builtins)}):
        raise BadInput(
            f"{node.name} uses {', '.join(outside)} from outside, and only its own source travels; "
            "import or define them inside it"
        )
    return source


def _outside_names(code: CodeType, outermost: bool = True) -> Iterator[str]:
    """Yields the globals that code reads. The outermost code has defaults and decorators."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME") if outermost else ("LOAD_GLOBAL",)
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _outside_names(constant, outermost=False)
