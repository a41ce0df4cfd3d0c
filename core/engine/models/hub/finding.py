"""Finding a model by what the user calls it: a folder, a GGUF file or a name on the hub."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from engine.models.checkpoint.checkpoint import INDEX, TOKENIZER_FILES, Checkpoint
from engine.models.formats.quantization_files import QUANTIZATION_FILES
from engine.models.hub.downloading import download, download_small_files, remove_abandoned_parts
from engine.models.hub.pickles import refuse_pickles
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError

_MODULES = "modules.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", INDEX, "*processor_config.json"),
    *(*TOKENIZER_FILES, "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
    *(_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors"),
    *QUANTIZATION_FILES,
]


def find_checkpoint(config: Config, *, weights: bool = True) -> Checkpoint:
    """Find `config.model`. The network is used only if a file that is needed is not on disk."""
    return _find(config, weights, fetch=weights)


def locate_checkpoint(config: Config) -> Checkpoint:
    """The checkpoint that `find_checkpoint` would give, with any download of weights put off."""
    return _find(config, weights=True, fetch=False)


def pull_checkpoint(config: Config) -> Checkpoint:
    """As `find_checkpoint`, but the hub is asked for a later commit even if the cache has one."""
    return _find(config, weights=True, fetch=True, latest=True)


def awaits_download(checkpoint: Checkpoint) -> bool:
    """Whether `find_checkpoint` has more to do than `locate_checkpoint` did."""
    if not hub_commit(checkpoint.folder):
        return False
    files = checkpoint.weight_files()
    needed = checkpoint.config.load_format != "dummy" or checkpoint.folder in files
    return needed and not all(file.exists() for file in files)


def hub_commit(path: Path) -> str | None:
    """The commit that a file or folder in the hub's cache belongs to."""
    found = re.search(r"(?:^|/)models--[^/]+/snapshots/([0-9a-f]{40})(?:/|$)", path.as_posix())
    return found[1] if found else None


def _find(config: Config, weights: bool, fetch: bool, latest: bool = False) -> Checkpoint:
    name, weights = config.model.strip(), weights and config.load_format != "dummy"
    path = Path(name).expanduser()
    if name and path.is_dir():
        checkpoint = Checkpoint(path, config)
        if weights and not any(path.glob("*.safetensors")):
            refuse_pickles(checkpoint, (file.name for file in path.glob("*.bin")))
        return checkpoint
    if path.is_file() or (":" in name and not name.startswith(":")) or _is_gguf(path):
        return _find_gguf(name, path, config, fetch, latest)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise EngineError(f"There is no folder {path}. Check the path, or give a hub model's name.")

    if latest:
        return _update(name, config, partial(_download, name, weights=weights, fetch=fetch))
    with hub_errors(f"The model {name!r}"):
        return cached_checkpoint(name, config, weights) or _download(name, config, weights, fetch)


def _update(repo: str, config: Config, get: Callable[[Config], Checkpoint]) -> Checkpoint:
    """The hub's client points a cached branch at a new commit with its first file. So the commit
    is fetched by its hash first, and the old one serves until all of the new one is there."""
    from huggingface_hub import model_info

    with hub_errors(f"The model {repo!r}", failure="could not be downloaded"):
        get(replace(config, revision=model_info(repo, revision=config.revision).sha))
        return get(config)


def cached_checkpoint(name: str, config: Config, weights: bool = True) -> Checkpoint | None:
    """A model of the hub in transformers' layout, if the cache has all that is needed of it."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=config.revision)
    if isinstance(cached, str):
        checkpoint = Checkpoint(Path(cached).parent, config)
        needed = checkpoint.weight_files() if weights else []
        if not config.skip_tokenizer_init:
            needed.append(checkpoint.tokenizer_file())
        if all(file.exists() for file in needed):
            # transformers fills the same cache, and leaves out the files that say how to pool.
            known = try_to_load_from_cache(name, _MODULES, revision=config.revision)
            if known or not weights or model_spec(checkpoint).task != "embed":
                return checkpoint
    return None


def _is_gguf(path: Path) -> bool:
    """By its name or, since some tools store models under a hash, by how it begins."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


def _find_gguf(name: str, path: Path, config: Config, fetch: bool, latest: bool) -> Checkpoint:
    from engine.models.hub import gguf_finding as finding

    place, colon, tag = (part.strip() for part in name.rpartition(":"))
    if path.is_file() and not _is_gguf(path):
        raise EngineError(
            f"{path} is a file, and not a GGUF file. Give the folder that holds the model's "
            "config.json."
        )
    if path.is_file() or not colon:
        return finding.at_path(path, config)
    if (folder := Path(place).expanduser()).is_dir():
        return finding.in_folder(folder, tag, config)
    if latest:
        get = partial(finding.on_hub, place, tag, weights=fetch, latest=True)
        return _update(place, config, get)
    with hub_errors(f"The model {place!r}"):
        return finding.on_hub(place, tag, config, fetch)


def _download(name: str, config: Config, weights: bool, fetch: bool) -> Checkpoint:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    remove_abandoned_parts(name)
    folder = download_small_files(name, _SMALL_FILES, config.revision)
    checkpoint = Checkpoint(folder, config)
    commit, has_config = checkpoint.folder.name, (checkpoint.folder / "config.json").exists()
    missing = [file.name for file in checkpoint.weight_files() if weights and not file.exists()]
    files = list_repo_files(name, revision=commit) if missing or not has_config else []
    absent = set(missing) - set(files)
    if (absent or not has_config) and any(file.lower().endswith(".gguf") for file in files):
        from engine.models.hub.gguf_finding import choose_file

        choose_file(files, "", name)  # With no tag, this lists those that it has.
    if not has_config:
        raise EngineError(f"{name} has no config.json. Use a model in transformers' layout.")
    model_spec(checkpoint)  # Refuse an unsupported model before fetching gigabytes of it.
    if model_spec(checkpoint).task == "embed":
        try:
            with suppress(errors.RemoteEntryNotFoundError):  # The cache notes that there is none.
                hf_hub_download(name, _MODULES, revision=commit)
        except errors.LocalEntryNotFoundError as error:
            raise EngineError(
                f"The cached {name} lacks {_MODULES}, which says how to pool, and the hub is out "
                f"of reach. Start once online or, to take the tokens' mean, give {folder}."
            ) from error
    if absent:
        refuse_pickles(checkpoint, files, name)
        raise EngineError(
            f"{name} has no {min(absent)}. engine reads safetensors weights and GGUF files: use a "
            "copy of the model that has them."
        )
    if fetch:
        download(name, missing, commit)
    return checkpoint


@contextmanager
def hub_errors(
    subject: str, failure: str = "is not on disk and could not be downloaded"
) -> Iterator[None]:
    """Turn the many errors of the hub's client into a sentence that begins with `subject`."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                why = "is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            case errors.RevisionNotFoundError():
                why = "has no such revision. Give one of its branches, tags or commits."
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                why = (
                    "is neither a folder nor a model on the Hugging Face hub. Check the spelling "
                    "(owner/name); for a private model, run `hf auth login`."
                )
            case _:
                cause = str(error).strip().partition("\n")[0]
                why = (
                    f"{failure} ({cause}). Check the name, the network and the free disk space, "
                    "or give a folder."
                )
        raise EngineError(f"{subject} {why}") from error
