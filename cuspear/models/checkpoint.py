"""A published model's files: a folder, or a repository of the Hugging Face hub."""

import json
import os
import re
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeAlias

from cuspear.dtypes import Array, Shape
from cuspear.files import opened
from cuspear.models.config import Config
from cuspear.models.extras import library

Source: TypeAlias = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
COMMITTED = "checkpoint.committed"  # Holds the files of a save until they have moved up; see saving.py.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FLOAT_CODES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Files are fetched, and tensors read, only when asked for. Nothing is unpickled."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"folder_or_hub_id must be a folder or a Hugging Face id, got {type(source).__name__}"
            )
        self.source, path = os.fspath(source), Path(source).expanduser()
        self.folder = path.resolve() if path.is_dir() else None
        if path.is_file():
            raise ValueError(
                f"folder_or_hub_id must be the folder that holds config.json, got the file {path}"
            )
        if not self.folder and not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
            raise FileNotFoundError(f"there is no folder {path}")
        self._downloads: dict[str, Path | None] = {}  # The hub is asked even about a cached file.

    def find(self, name: str) -> Path | None:
        """The local path of a file that the checkpoint may lack."""
        if not self.folder:
            if name not in self._downloads:
                self._downloads[name] = _download(self.source, name)
            return self._downloads[name]
        return next(filter(Path.is_file, (self.folder / COMMITTED / name, self.folder / name)), None)

    def file(self, name: str) -> Path:
        """The local path of a file that the checkpoint must have."""
        if path := self.find(name):
            return path
        lacking = (
            f"the folder {self.source} has"
            if self.folder
            else f"there is no folder {self.source}, and the hub has"
        )
        raise FileNotFoundError(f"{lacking} no {name}" + ("" if self.folder else " under that name"))

    def json(self, name: str) -> Any:
        """The contents of a JSON file, or None if the checkpoint lacks it."""
        path = self.find(name)
        return path and _read_json(path)

    def settings(self, name: str) -> Config:
        """A side file such as preprocessor_config.json. It is empty if the checkpoint lacks it."""
        values = self.json(name)
        return Config({} if values is None else values, f"{name}: ")

    def tokenizer(self, max_length: int | None = None) -> Any:
        """From tokenizer.json. Whatever that says, it never pads, and cuts only at `max_length`."""
        tokenizers, path = library("tokenizers"), self.file("tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is cut short or is not a tokenizer ({error})") from error
        if tokenizers.__version__.startswith("0."):  # Which transformers requires.
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if max_length:
                tokenizer.enable_truncation(max_length)
            return tokenizer
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=max_length) if max_length else None
        return tokenizer.compile()

    @cached_property
    def config(self) -> Config:
        return Config(_read_json(self.file("config.json")))

    @cached_property
    def shards(self) -> dict[str, str]:
        """The file of each tensor, by the tensor's name."""
        if path := self.find(WEIGHTS):
            with opened(path) as file:
                return dict.fromkeys(file.keys(), WEIGHTS)
        if not self.find(SHARD_INDEX):
            raise FileNotFoundError(
                f"{self.source} has neither {WEIGHTS} nor {SHARD_INDEX}; pickles (.bin, .pth) are never read"
            )
        shards = dict(self.settings(SHARD_INDEX).section("weight_map").values)
        for name, shard in shards.items():
            if not isinstance(shard, str) or Path(shard).name != shard:
                raise ValueError(f"{SHARD_INDEX}: {name} must be in a file beside the index, got {shard!r}")
        return shards

    def __contains__(self, name: str) -> bool:
        return name in self.shards

    def tensor(self, name: str, shape: Shape) -> Array:
        """A floating tensor of that shape, as a NumPy array of its stored type."""
        if name not in self:
            raise ValueError(f"{self.source} lacks the tensor {name}")
        path = self.file(self.shards[name])
        with opened(path) as file:
            if name not in set(file.keys()):
                raise ValueError(f"{path} lacks the tensor {name}, which {SHARD_INDEX} puts there")
            entry = file.get_slice(name)
            if tuple(entry.get_shape()) != shape:
                raise ValueError(
                    f"{name} must have shape {list(shape)} to fit config.json, got {entry.get_shape()}"
                )
            if entry.get_dtype() not in _FLOAT_CODES:
                raise ValueError(
                    f"{name} must be {' or '.join(_FLOAT_CODES)}, got {entry.get_dtype()}; "
                    "quantised checkpoints are not supported"
                )
            return file.get_tensor(name)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short or is not JSON ({error})") from error


def _download(repository: str, name: str) -> Path | None:
    hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
            return None  # From a mirror, which lacks the hub's own error codes.
        # Offline, a file counts as absent only if the hub has said so before.
        if hub.try_to_load_from_cache(repository, name) is None:
            raise FileNotFoundError(
                f"{repository} is not a folder, and its {name} is neither cached nor within reach: {error}"
            ) from error
        return None
    except errors.EntryNotFoundError:
        return None
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repository} is neither a folder nor a Hugging Face model that you may read: {error}"
        ) from error
