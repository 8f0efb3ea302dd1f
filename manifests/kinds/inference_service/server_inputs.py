"""Resolves what a model's server is given: its variables, its command line and its config file.

Every setting that Headrace reads from the model's container goes through here, so `check`, `up`,
`render` and a cluster agree. Other flags keep their `$(NAME)` for the kubelet, since their values
may be secret.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.parse.adapters import ADAPTERS_FLAG
from manifests.parse.command_line import (
    API_KEY_FLAG,
    API_KEY_VARIABLE,
    escape_variables,
    flag_name,
    is_flag,
)
from manifests.parse.environment import Environment, ObjectLookup, UnresolvedReference
from manifests.parse.mounted_files import read_mounted_file
from manifests.parse.vllm_config import CONFIG_FLAG, CONFIG_PATH, config_flags

# The servers that have OpenAI's API, and whose flags Headrace's engines understand.
KNOWN_SERVER = re.compile("vllm|huggingfaceserver", re.IGNORECASE)
_FLAGS_READ_FROM_ARGS = ("model", ADAPTERS_FLAG, "tensor-parallel-size", "pipeline-parallel-size")
_SHELL_WORD = re.compile(r"[^\s\"';&|=<>()`]+")
_MAX_FILES, _MAX_WORDS = 16, 2000
# The names of variables that an image's start script may turn into flags.
_FLAGS_VARIABLE = re.compile("ARGS|FLAGS|OPTS|OPTIONS")


class UnknownSetting(BadField):
    """A setting refers to a variable whose value cannot be known from what was given."""


def no_objects(kind: str, name: str) -> Object:
    """Is the `ObjectLookup` for a manifest that stands alone."""
    raise UnresolvedReference(f"the {kind} {name} is not among the manifests")


class ServerInputs:
    """Holds one container's inputs. `pod` has its volumes, and `pod_fields` is for `fieldRef`.

    `resolved` collects the settings that came from references, for a revision's record. Given
    those as `recorded`, it gives the same values again, whatever has become of their sources.
    """

    def __init__(
        self,
        container: Object,
        pod: Object,
        pod_fields: Mapping[str, str],
        lookup: ObjectLookup,
        recorded: Mapping[str, str] | None = None,
    ) -> None:
        self.container, self.pod, self._lookup = container, pod, lookup
        self.environment = Environment(_without_unused_sources(container), lookup, pod_fields)
        self.resolved: dict[str, str] = {}
        self._recorded = recorded

    @cached_property
    def command_line(self) -> str:
        """The items of `command` and `args`, expanded as far as is known, in one line."""
        words = [*self.container.get("command", []), *self.container.get("args", [])]
        return " ".join(self.environment.expand(word).text or "" for word in words)

    @cached_property
    def named_files(self) -> dict[str, str | UnresolvedReference]:
        """The text of each file that `command` names, or that such a file names, by its path.

        A file that no ConfigMap or Secret holds is left out: it is a part of the image.
        """
        files: dict[str, str | UnresolvedReference] = {}
        texts = [self.command_line] if self.container.get("command") else []
        words = (word for text in texts for word in _SHELL_WORD.finditer(text))
        for word in islice(words, _MAX_WORDS):
            if word[0] in files or len(files) == _MAX_FILES:
                continue
            try:
                if content := self._read_file(word[0]):
                    files[word[0]] = text = content.decode(errors="replace")
                    texts.append(text)
            except UnresolvedReference as error:
                files[word[0]] = error
        return files

    @cached_property
    def config(self) -> dict[str, list[str]] | UnresolvedReference:
        """The flags in the file that vLLM's `--config` names, or why they cannot be known."""
        image = self.container.get("image") or ""
        is_custom = image and self.container.get("command")
        named = CONFIG_PATH.search(self.command_line)
        if not named or (is_custom and not KNOWN_SERVER.search(f"{image} {self.command_line}")):
            return {}
        try:
            content = self._read_file(named[1])
        except UnresolvedReference as error:
            return error
        if content is None:
            return UnresolvedReference("no ConfigMap or Secret among the pod's volumes holds it")
        return config_flags(content)

    def config_value(self, flag: str) -> str | None:
        """Returns the first value of a flag in the config file."""
        label = f"--{CONFIG_FLAG} {flag}"
        if self._recorded is not None:
            return self._recorded.get(label)
        if isinstance(self.config, dict) and self.config.get(flag):
            return self.resolved.setdefault(label, self.config[flag][0])
        return None

    def may_set(self, name: str) -> bool:
        """Returns whether a source of `envFrom` that is unread may set a variable."""
        if self._recorded is not None:
            return f"$({name})" in "".join(self._recorded)
        return name.isidentifier() and bool(self.environment.unread_source_of(name))

    def resolve(self, text: str, path: FieldPath) -> str:
        """Returns the value of a setting that Headrace reads. Raises `UnknownSetting`."""
        if self._recorded and text in self._recorded:
            return self._recorded[text]
        value = self.environment.expand(text)
        if value.problem and self._recorded is None:
            problem = (
                f"{text[:80]} cannot be resolved: {value.problem}; add that, or write the value"
            )
            raise UnknownSetting(path, problem)
        if value.variables:
            self.resolved[text] = value.text or ""
        return value.text or ""

    def resolve_structure(self, args: Sequence[str], args_path: FieldPath) -> list[str]:
        """Fills in the references that decide which flags, adapters and task there are.

        Each item keeps its position, and is escaped for the kubelet. Raises `BadField`.
        """
        items, current_flag = [], ""
        for index, item in enumerate(args):
            path = (*args_path, index)
            is_key = current_flag == API_KEY_FLAG and not is_flag(item)
            if not is_key and self._names_flag_by_reference(item, path):
                item = escape_variables(self.resolve(item, path))
            value = item
            if is_flag(item):
                current_flag, value = flag_name(item), item.partition("=")[2]
            if "$(" in value and self._must_be_known(current_flag, value):
                item = escape_variables(self.resolve(item, path))
            items.append(item)
        return items

    def warnings(self, engine_args: Sequence[str]) -> list[str]:
        """Warns of what the engine's flags refer to, if that cannot be known here."""
        problems = {item: self.environment.expand(item).problem for item in engine_args}
        unknown = [(item, problem) for item, problem in problems.items() if problem]
        warnings = [f"{_references(item)} in args is unknown here: {why}" for item, why in unknown]
        if not isinstance(self.config, dict):
            return [*warnings, f"the file of --{CONFIG_FLAG} cannot be checked: {self.config}"]
        return warnings + [
            f"{flag} in the file of --{CONFIG_FLAG} is not seen by Headrace; move it to args"
            for flag in _FLAGS_READ_FROM_ARGS
            if flag in self.config
        ]

    def _names_flag_by_reference(self, item: str, path: FieldPath) -> bool:
        if "$(" not in item.partition("=")[0]:
            return False
        if self._recorded is not None:
            return is_flag(self._recorded.get(item, ""))
        value = self.environment.expand(item)
        if not is_flag(value.text or ""):
            return False
        if value.is_secret:  # filling it in would put the Secret's content into the pod's spec
            problem = "a Secret may give a flag's value, but not its name; write --FLAG=$(NAME)"
            raise BadField(path, problem)
        return True

    def _must_be_known(self, flag: str, value: str) -> bool:
        if flag != ADAPTERS_FLAG:
            return flag == "task"
        # An adapter's name is routed by, and its URI is pulled. A folder is left to the kubelet.
        name, _, _ = value.partition("=")
        return "$(" in name or "://" in (self.environment.expand(value).text or "")

    def _read_file(self, path: str) -> bytes | None:
        return read_mounted_file(path, self.container, self.pod.get("volumes", []), self._lookup)


def _references(item: str) -> str:
    """Quotes the references in an item, and none of its other text, which may be secret."""
    return ", ".join(re.findall(r"\$\([^()]*\)", item))[:80]


def _without_unused_sources(container: Object) -> Object:
    """Drops each `valueFrom` that no setting can depend on, so that its Secret is never read."""
    env = container.get("env", [])
    texts = [*container.get("command", []), *container.get("args", [])]
    texts += [variable.get("value") or "" for variable in env]
    referenced = set(re.findall(r"\$[({]?([\w.-]+)", " ".join(texts)))
    referenced |= {API_KEY_VARIABLE, *re.findall(r"\$\{?(\w+)", " ".join(texts))}
    used = [
        variable
        for variable in env
        if not variable.get("valueFrom")
        or variable["name"] in referenced
        or _FLAGS_VARIABLE.search(variable["name"])
    ]
    return container | {"env": used}
