"""Decides where a service's weights come from, and at which paths its engine sees them."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from headrace_core.errors import BadField, FieldPath
from manifests.kinds.inference_service.model_args import ModelArgs, hub_uri
from manifests.kinds.inference_service.schema import PREDICTOR_PATH, ModelSpec, StorageUri
from manifests.kinds.inference_service.server_inputs import ServerInputs
from manifests.names import MODELS_PATH
from manifests.parse.command_line import flag_value, paths_pattern
from manifests.parse.uri import parse_uri, validate_uri, without_query
from manifests.spec import Mount
from manifests.stores.folders import ClaimUri

_STORAGE_URIS_PATH: FieldPath = (*PREDICTOR_PATH, "storageUris")
_MAX_STORAGE_URIS = 100
# A mount at one of these would hide files that the replica needs.
_RESERVED_MOUNT_PATH = re.compile(r"/(tmp|dev|proc|sys|etc|usr|var|var/cache|var/cache/headrace)")


class StorageLayout(NamedTuple):
    """The model's URI and folder, and whatever else is mounted beside it."""

    uri: str | None = None  # None if nothing in the manifest names a model
    mount_path: str = MODELS_PATH
    subfolder: str = ""  # the model's folder, relative to `mount_path`
    other_mounts: tuple[Mount, ...] = ()


def read_storage_layout(
    model: ModelSpec,
    storage_uris: list[StorageUri],
    model_args: ModelArgs,
    inputs: ServerInputs,
    model_path: FieldPath,
    warnings: list[str],
) -> StorageLayout:
    """Works out which of a manifest's URIs is the model. Raises `BadField`.

    The first of these counts: `--model_id`, the mount that holds the folder in `--model`, a model
    that `--model` alone names, and the likeliest of the mounts.
    """
    args_path = (*model_path, "args")
    listed_mounts = _read_storage_uris(storage_uris)
    single_uri = _read_single_uri(model, inputs, model_path, warnings)
    if single_uri and listed_mounts:
        problem = "cannot be combined with storageUri or storage; list all of them here"
        raise BadField(_STORAGE_URIS_PATH, problem)
    mounts = [Mount(MODELS_PATH, single_uri)] if single_uri else listed_mounts

    if model_args.hub_uri:
        if single_uri and single_uri != model_args.hub_uri:
            warnings.append("storageUri is ignored: --model_id wins, as it does in KServe")
        return _layout_from_flag(model_args.hub_uri, listed_mounts, args_path)

    folder = PurePosixPath(model_args.model)
    enclosing_mounts = [mount for mount in mounts if folder.is_relative_to(mount.path)]
    # Beside storageUris, an absolute path that lies in none of them is taken for a mistake.
    flag_names_model = model_args.model and not single_uri and not (mounts and folder.is_absolute())
    subfolder = ""
    if enclosing_mounts:
        if ".." in folder.parts:
            raise BadField(args_path, f"{folder} must not have .. in it")
        model_mount = max(enclosing_mounts, key=lambda mount: len(mount.path))
        subfolder = "/".join(folder.relative_to(model_mount.path).parts)
    elif flag_names_model:
        if folder.is_relative_to(MODELS_PATH) and not model.volume_mounts:
            return StorageLayout()  # nothing would put any file there
        return _layout_from_flag(
            _uri_of_model_flag(model_args, inputs, args_path), mounts, args_path
        )
    elif mounts:
        model_mount = _likeliest_model(mounts, model)
        model_name = without_query(model_mount.uri)
        if model_args.model:
            warnings.append(f"{model_args.model} in args is ignored: the model is {model_name}")
        elif model_mount.path != MODELS_PATH:
            warnings.append(
                f"the model is taken to be {model_name}; --model_dir=PATH names another"
            )
    else:
        return StorageLayout()

    if isinstance(claim := parse_uri(model_mount.uri), ClaimUri):
        subfolder = claim.gguf_name or subfolder
    other_mounts = tuple(mount for mount in mounts if mount is not model_mount)
    warnings += [
        f"{without_query(mount.uri)} is mounted, but no flag names {mount.path}; "
        f"to serve it as a LoRA adapter, add --lora-modules=NAME={mount.path}"
        for mount in other_mounts
        if not _is_referenced(mount, model) and not model.command
    ]
    return StorageLayout(
        uri=model_mount.uri,
        mount_path=model_mount.path,
        subfolder=subfolder,
        other_mounts=other_mounts,
    )


def _uri_of_model_flag(model_args: ModelArgs, inputs: ServerInputs, args_path: FieldPath) -> str:
    """Returns `--model` as a URI: one on the Hub if it looks like a name there, or else itself."""
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model_args.model):
        revision = flag_value(model_args.engine_args, "revision") or ""
        return hub_uri(model_args.model, inputs.resolve(revision, args_path))
    return model_args.model


def _layout_from_flag(uri: str, listed_mounts: list[Mount], args_path: FieldPath) -> StorageLayout:
    """Mounts the model that a flag names, away from the paths that `storageUris` may use."""
    return StorageLayout(
        uri=validate_uri(uri, args_path),
        mount_path="/mnt/base-model" if listed_mounts else MODELS_PATH,
        other_mounts=tuple(listed_mounts),
    )


def _likeliest_model(mounts: list[Mount], model: ModelSpec) -> Mount:
    """Picks the first mount that no flag has another use for, under /mnt/models if there is one."""

    def unlikeliness(mount: Mount) -> tuple[bool, bool, bool]:
        has_other_use = mount.path != MODELS_PATH and _is_referenced(mount, model)
        is_elsewhere = not PurePosixPath(mount.path).is_relative_to(MODELS_PATH)
        # A flag may name /mnt/models on the way to a file in it. One that ends there uses it all.
        ends_a_flag = any(re.search(rf'{re.escape(mount.path)}/?("|$)', arg) for arg in model.args)
        return has_other_use, is_elsewhere, ends_a_flag

    return min(mounts, key=unlikeliness)


def _is_referenced(mount: Mount, model: ModelSpec) -> bool:
    """Returns whether a flag or an environment variable names a mount's path."""
    texts = [*model.args, *(variable.value or "" for variable in model.env)]
    return any(map(paths_pattern(mount.path).search, texts))


def _read_single_uri(
    model: ModelSpec, inputs: ServerInputs, model_path: FieldPath, warnings: list[str]
) -> str | None:
    """Returns the URI from `storageUri`, or else `storage`, or else the variable STORAGE_URI."""
    uri, path = model.storage_uri, (*model_path, "storageUri")
    if storage := model.storage:
        parameters, parameters_path = storage.parameters, (*model_path, "storage", "parameters")
        if parameters.get("type", "s3") != "s3":
            raise BadField((*parameters_path, "type"), "only s3 is supported")
        if "secret_access_key" in parameters:
            problem = "would appear in every pod's spec; move it to the Secret storage-config"
            raise BadField((*parameters_path, "secret_access_key"), problem)
        if storage.schema_path:
            warnings.append("storage.schemaPath is ignored: it is ModelMesh's")
        if not uri:
            uri = f"s3://{parameters.get('bucket', '')}/{storage.path.lstrip('/')}"
    if not uri:
        # As in KServe, only a value that is written under `env` counts.
        written = {item.name: item.value for item in model.env}.get("STORAGE_URI")
        path = (*model_path, "env")
        uri = inputs.resolve(written or "", path)
    if not uri:
        return None
    return validate_uri(uri, path, bucket_is_optional=bool(model.storage))


def _read_storage_uris(entries: list[StorageUri]) -> list[Mount]:
    """Returns a mount for each entry of `storageUris`. Raises `BadField`."""
    if len(entries) > _MAX_STORAGE_URIS:
        problem = f"has more than the limit of {_MAX_STORAGE_URIS}; mount their parent folder"
        raise BadField(_STORAGE_URIS_PATH, problem)
    mounts: list[Mount] = []
    for index, entry in enumerate(entries):
        entry_path = (*_STORAGE_URIS_PATH, index)
        folder = (entry.mount_path or MODELS_PATH).rstrip("/") or "/"
        if not re.fullmatch(r"(/\w[\w.-]*)+", folder) or _RESERVED_MOUNT_PATH.fullmatch(folder):
            problem = f"must be a folder of its own, such as {MODELS_PATH}/adapter, not {folder!r}"
            raise BadField((*entry_path, "mountPath"), problem)
        if any(mount.path == folder for mount in mounts):
            problem = f"{folder} is taken by an earlier entry; give each a path of its own"
            raise BadField((*entry_path, "mountPath"), problem)
        mounts.append(Mount(folder, validate_uri(entry.uri, (*entry_path, "uri"))))

    claims = [mount for mount in mounts if parse_uri(mount.uri).volume()]
    for index, mount in enumerate(mounts):
        for claim in claims:
            if mount.path.startswith(f"{claim.path}/"):
                raise BadField(
                    (*_STORAGE_URIS_PATH, index, "mountPath"),
                    f"lies inside {claim.uri}, which is read-only; mount it beside {claim.path}",
                )
    return mounts
