"""Where a service's weights come from, and where its engine sees them."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from headrace_core.errors import BadField, FieldPath
from manifests.kinds.inference_service.model_args import Arguments
from manifests.kinds.inference_service.schema import ModelSpec, StorageUri
from manifests.names import MODELS_PATH
from manifests.parse.flags import flag_value, paths_pattern
from manifests.parse.uri import checked_uri
from manifests.spec import Mount

_URIS: FieldPath = ("spec", "predictor", "storageUris")
_MOST_ENTRIES = 100
_TAKEN = re.compile(r"/(tmp|dev|proc|sys|etc|usr|var|var/cache|var/cache/headrace)")


class Layout(NamedTuple):
    uri: str | None = None
    path: str = MODELS_PATH
    subfolder: str = ""
    mounts: tuple[Mount, ...] = ()


def read_layout(
    model: ModelSpec,
    entries: list[StorageUri],
    arguments: Arguments,
    at: FieldPath,
    warnings: list[str],
) -> Layout:
    """Its `uri` is None if nothing names a model."""
    mounts = _mounts(entries)
    if uri := _single_uri(model, at, warnings):
        if mounts:
            raise BadField(
                _URIS, "cannot stand beside storageUri or storage; list all of them here"
            )
        mounts = [Mount(MODELS_PATH, uri)]
    if arguments.hub_uri:
        if uri and uri != arguments.hub_uri:
            warnings.append("storageUri is ignored: --model_id wins, as it does in KServe")
        return _from_flag(arguments.hub_uri, mounts if entries else [], at)
    named = PurePosixPath(arguments.model)
    if holders := [mount for mount in mounts if named.is_relative_to(mount.path)]:
        chosen = max(holders, key=lambda mount: len(mount.path))
        subfolder = "/".join(named.relative_to(chosen.path).parts)
        if ".." in named.parts:
            raise BadField((*at, "args"), f"{named} must not have .. in it")
    elif arguments.model and not uri and (not mounts or not named.is_absolute()):
        if named.is_relative_to(MODELS_PATH) and not model.volume_mounts:
            return Layout()
        revision = flag_value(arguments.engine_args, "revision")
        hub = f"hf://{arguments.model}" + f":{revision}" * bool(revision)
        is_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", arguments.model)
        return _from_flag(hub if is_hub else arguments.model, mounts, at)
    elif mounts:
        chosen, subfolder = _likeliest(mounts, model), ""
        if arguments.model:
            warnings.append(f"{arguments.model} in args is ignored: the model is {chosen.uri}")
        elif chosen.path != MODELS_PATH:
            warnings.append(
                f"the model is taken to be {chosen.uri}; --model_dir=PATH names another"
            )
    else:
        return Layout()
    others = tuple(mount for mount in mounts if mount is not chosen)
    warnings += [
        f"{mount.uri} is mounted, but no flag names {mount.path}; "
        f"to serve it as a LoRA adapter, add --lora-modules=NAME={mount.path}"
        for mount in others
        if not _is_mentioned(mount, model) and not model.command
    ]
    return Layout(chosen.uri, chosen.path, subfolder, others)


def _from_flag(uri: str, mounts: list[Mount], at: FieldPath) -> Layout:
    """The model keeps out of the way of the entries of storageUris."""
    path = "/mnt/base-model" if mounts else MODELS_PATH
    return Layout(checked_uri(uri, (*at, "args")), path, "", tuple(mounts))


def _likeliest(mounts: list[Mount], model: ModelSpec) -> Mount:
    """The first that no flag has another use for, under /mnt/models if there is one."""
    return min(
        mounts,
        key=lambda mount: (
            mount.path != MODELS_PATH and _is_mentioned(mount, model),
            not PurePosixPath(mount.path).is_relative_to(MODELS_PATH),
            any(re.search(rf'=?{re.escape(mount.path)}/?("|$)', arg) for arg in model.args),
        ),
    )


def _is_mentioned(mount: Mount, model: ModelSpec) -> bool:
    texts = [*model.args, *(variable.value or "" for variable in model.env)]
    return any(map(paths_pattern(mount.path).search, texts))


def _single_uri(model: ModelSpec, at: FieldPath, warnings: list[str]) -> str | None:
    uri, path = model.storage_uri, (*at, "storageUri")
    if storage := model.storage:
        parameters = storage.parameters
        if parameters.get("type", "s3") != "s3":
            raise BadField((*at, "storage", "parameters", "type"), "only s3 is supported")
        if "secret_access_key" in parameters:
            problem = "would stand in every pod's spec; move it to the Secret storage-config"
            raise BadField((*at, "storage", "parameters", "secret_access_key"), problem)
        if storage.schema_path:
            warnings.append("storage.schemaPath is ignored: it is ModelMesh's")
        uri = uri or f"s3://{parameters.get('bucket', '')}/{storage.path.lstrip('/')}"
    if not uri:
        uri, path = (
            next((v.value for v in model.env if v.name == "STORAGE_URI"), None),
            (*at, "env"),
        )
    return checked_uri(uri, path, has_bucket=bool(model.storage)) if uri else None


def _mounts(entries: list[StorageUri]) -> list[Mount]:
    if len(entries) > _MOST_ENTRIES:
        raise BadField(
            _URIS, f"has more than the limit of {_MOST_ENTRIES}; mount their parent folder"
        )
    mounts: list[Mount] = []
    for index, entry in enumerate(entries):
        path, at = (
            (entry.mount_path or MODELS_PATH).rstrip("/") or "/",
            (*_URIS, index, "mountPath"),
        )
        if not re.fullmatch(r"(/\w[\w.-]*)+", path) or _TAKEN.fullmatch(path):
            raise BadField(
                at, f"must be a folder of its own, such as {MODELS_PATH}/adapter, not {path!r}"
            )
        if any(mount.path == path for mount in mounts):
            raise BadField(at, f"{path} is taken by an earlier entry; give each a path of its own")
        mounts.append(Mount(path, checked_uri(entry.uri, (*_URIS, index, "uri"))))
    for index, mount in enumerate(mounts):
        for claim in mounts:
            if claim.uri.lower().startswith("pvc://") and mount.path.startswith(f"{claim.path}/"):
                problem = (
                    f"lies inside {claim.uri}, which is read-only; mount it beside {claim.path}"
                )
                raise BadField((*_URIS, index, "mountPath"), problem)
    return mounts
