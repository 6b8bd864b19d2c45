"""The file itself: named arrays and a JSON header, checksummed and written atomically."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from . import migrations
from .description import Description, is_description
from .encodings import decode, encode, further_keys

FORMAT_VERSION = 3


class Header(NamedTuple):
    version: int
    optimizers: dict[str, Description]
    encodings: dict[str, str]
    checksums: dict[str, int] | None  # format 1 has none
    keys: list[str]


def local_path(path: str | os.PathLike[str]) -> Path:
    # `Path` turns a URL's two slashes into one. A single letter and a colon is a Windows drive.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fsdecode(path)):
        raise ValueError(f"{path} is a URL. Use a local file and copy it, or use Orbax.")
    local = Path(os.path.expanduser(os.fsdecode(path)))
    if local.exists() and not (local.is_file() or local.is_dir()):
        raise ValueError(f"{path} is a device or a pipe, and a checkpoint must be a file.")
    return local


def write(path: Path, arrays: dict[str, Any], optimizers: dict[str, Any]) -> None:
    tensors, encodings = encode(arrays)
    checksums = {key: _checksum(x) for key, x in tensors.items()}
    sections = {"optimizers": optimizers, "encodings": encodings, "checksums": checksums}
    metadata = {"format": "eqopt", "version": str(FORMAT_VERSION)}
    metadata |= {key: json.dumps(value) for key, value in sections.items()}
    metadata["checksum"] = _header_checksum(metadata, {k: x.shape for k, x in tensors.items()})

    path = path.resolve()  # write through a link rather than over it
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name[:48]}.") as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}, which is unchanged: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        # safetensors makes files that only their owner can read. `usual` has the default mode.
        usual.touch()
        _copy_access(path if path.is_file() else usual, draft)
        draft.replace(path)


def _copy_access(source: Path, draft: Path) -> None:
    """Give `draft` the group, owner and mode of `source`, as far as this process may."""
    if hasattr(os, "chown"):
        status = source.stat()
        # One at a time, since any member may set the group, but only root the owner.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
    shutil.copymode(source, draft)


def read(path: Path, is_wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Header]:
    """The wanted arrays, in host memory, and the header. The others are never touched."""
    with path.open("rb") as raw:
        start = raw.read(9)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, file)
            keys = filter(is_wanted, header.keys)
            return {key: _array(path, file, header, key) for key in keys}, header
    except safetensors.SafetensorError as error:
        # A safetensors file starts with the length of its JSON header.
        if start[8:] in (b"", b"{"):
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        raise ValueError(f"{path} is not an eqopt checkpoint, nor any safetensors file.") from error


def _header(path: Path, file: Any) -> Header:
    metadata = file.metadata() or {}
    version = metadata.get("version", "")
    if metadata.get("format") != "eqopt" or not re.fullmatch(r"[0-9]{1,9}", version):
        raise ValueError(f"{path} is a safetensors file, but not an eqopt checkpoint.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade eqopt."
        )
    shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    is_checked = migrations.has_checksums(version, metadata)
    if is_checked and metadata.pop("checksum", None) != _header_checksum(metadata, shapes):
        raise ValueError(f"{path} is damaged: its header does not match its checksum.")
    try:
        optimizers, encodings = (json.loads(metadata[key]) for key in ("optimizers", "encodings"))
        checksums = json.loads(metadata["checksums"]) if is_checked else None
        if not all(map(is_description, optimizers.values())):
            raise ValueError("an optimizer's description is incomplete")
        further = {other for item in encodings.items() for other in further_keys(*item)}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its header is malformed: {error}") from error
    return Header(int(version), optimizers, encodings, checksums, sorted(shapes.keys() - further))


def _array(path: Path, file: Any, header: Header, key: str) -> Any:
    def tensor(key: str) -> np.ndarray:
        x = file.get_tensor(key)
        if header.checksums is not None and header.checksums[key] != _checksum(x):
            raise ValueError("it does not match its checksum")
        return x

    try:
        return decode(key, header.encodings.get(key), tensor)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged at {key}: {error}") from error


def _checksum(x: np.ndarray) -> int:
    return zlib.crc32(x.reshape(-1).view(np.uint8).data, zlib.crc32(x.dtype.name.encode()))


def _header_checksum(metadata: dict[str, str], shapes: dict[str, Any]) -> str:
    return str(zlib.crc32(json.dumps([metadata, shapes], sort_keys=True).encode()))
