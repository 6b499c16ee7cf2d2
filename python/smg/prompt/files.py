"""A model's small files (tokenizer, configs, templates), from a folder, the hub or a worker."""

import atexit
import hashlib
import io
import json
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Self

from smg.chat import Json
from smg.errors import SetupError

_HUB_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
]
_MAX_BUNDLE_FILES = 256
_MAX_BUNDLE_BYTES = 256 << 20  # unpacked
_REMEDY = "Pass --tokenizer-path with a folder that holds the model's tokenizer.json."


class ModelFiles:
    def __init__(self, folder: Path, tokenizer_name: str = "tokenizer.json") -> None:
        self.folder = folder
        self.tokenizer_name = tokenizer_name
        self.config = self.read_json("config.json")
        self.generation_config = self.read_json("generation_config.json")
        self.tokenizer_config = self.read_json("tokenizer_config.json")

    @classmethod
    def locate(cls, path_or_hub_id: str) -> Self:
        """Takes a folder, a tokenizer's JSON file or a hub id. Blocks while it downloads."""
        path = Path(path_or_hub_id).expanduser()
        if path.is_dir():
            return cls(path)
        if path.is_file():
            return cls(path.parent, path.name)
        if path_or_hub_id.startswith(("/", ".", "~")):
            raise SetupError(f"{path_or_hub_id} does not exist on this machine. {_REMEDY}")
        return cls(_download(path_or_hub_id))

    @classmethod
    def from_bundle(cls, zip_bytes: bytes, sha256: str) -> Self:
        """Unpacks a worker's answer to GetTokenizer into a folder that lasts until exit."""
        if hashlib.sha256(zip_bytes).hexdigest() != sha256.lower():
            raise SetupError(f"The worker's tokenizer bundle does not match its SHA-256 digest. {_REMEDY}")
        folder = Path(tempfile.mkdtemp(prefix="smg-tokenizer-"))
        try:
            _unpack(zip_bytes, folder)
            files = cls(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return files

    def read_text(self, name: str) -> str | None:
        """None if there is no such file."""
        try:
            return (self.folder / name).read_text(encoding="utf-8")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {self.folder / name}: {error}") from error

    def read_json(self, name: str) -> Json:
        """Empty if there is no such file."""
        text = self.read_text(name)
        try:
            value = {} if text is None else json.loads(text)  # not msgspec: some configs hold `Infinity`
        except ValueError as error:
            raise SetupError(f"{self.folder / name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise SetupError(f"{self.folder / name} does not hold a JSON object.")
        return value


def _download(hub_id: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=_HUB_FILES))
    except Exception as error:  # the hub's client passes on whatever its HTTP library raises
        # Offline, it refuses a snapshot that lacks any of the files, though another client cached all that matter.
        for name in ("tokenizer.json", "vocab.txt", "vocab.json"):
            if cached := _cached_file(hub_id, name):
                return cached.parent
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{hub_id} is not a folder here, and fetching it from the Hugging Face hub failed: {reason}\n"
            f"{_REMEDY} For a gated or private model, set HF_TOKEN."
        ) from error


def _cached_file(hub_id: str, name: str) -> Path | None:
    import huggingface_hub

    try:
        found = huggingface_hub.try_to_load_from_cache(hub_id, name)
    except ValueError:  # not a hub id at all
        return None
    return Path(found) if isinstance(found, str) else None


def _unpack(zip_bytes: bytes, folder: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(zip_bytes)) as bundle:
            _check_members(bundle.infolist())
            bundle.extractall(folder)  # reads no more than each member's declared size, and makes no links
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"Cannot unpack the worker's tokenizer bundle: {error}. {_REMEDY}") from error


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > _MAX_BUNDLE_FILES or sum(member.file_size for member in members) > _MAX_BUNDLE_BYTES:
        raise ValueError(f"it holds more than {_MAX_BUNDLE_FILES} files or {_MAX_BUNDLE_BYTES >> 20} MiB")
    for member in members:
        path = PurePosixPath(member.filename)
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{member.filename!r} points outside it")
