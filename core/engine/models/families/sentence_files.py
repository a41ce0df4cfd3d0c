"""The files that sentence-transformers saves beside a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from engine.models.decoder.pooling import Dense, Mode, Pooling
from engine.models.hf_config import HfConfig, read_json
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint
    from engine.plugin.ops import Unary

_SETTINGS = "config_sentence_transformers.json"
_INPUT = "sentence_bert_config.json"
# The older way to name modes, in the order in which their results are joined.
_MODE_FLAGS: Mapping[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: Mapping[str, Unary | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


def read_modules(checkpoint: Checkpoint, hidden: int, pooling: Pooling | None) -> Pooling:
    """Follow modules.json. A classifier brings its own `pooling`, and may have no more modules."""
    path = checkpoint.folder / "modules.json"
    classifies, size = pooling is not None, hidden
    for index, (kind, folder) in enumerate(_modules(path)):
        file = checkpoint.read_config(str(Path(folder, "config.json")))
        follows = pooling is not None and not classifies and pooling.squash is None
        if index == 0 and kind == "Transformer" and not folder:
            continue
        if index == 1 and kind == "LogitScore" and pooling and pooling.dense[0].verdict:
            continue
        if index == 1 and kind == "Pooling" and not classifies:
            if not file.values:
                _refuse(path, f"a Pooling in {folder!r}", "that has no config.json")
            pooling = _pooling(file)
            size *= len(pooling.modes)
        elif kind == "Dense" and pooling and follows:
            dense = _dense(file, size, checkpoint.folder / folder / "model.safetensors")
            pooling, size = replace(pooling, dense=(*pooling.dense, dense)), dense.outputs
        elif kind == "Normalize" and pooling and follows:
            pooling = replace(pooling, squash="normalize")
        else:
            order = "a Transformer in the model's own folder, a Pooling, any Dense, and a Normalize"
            _refuse(path, f"{kind} as module {index}", f"engine implements {order}")
    if pooling is None:
        _refuse(path, "no Pooling module", "engine gives one vector for each text")
    return pooling


def logit_score(checkpoint: Checkpoint) -> HfConfig | None:
    """The settings of the module that scores a pair by the logits of two tokens, if it has one."""
    modules = _modules(checkpoint.folder / "modules.json")
    folder = next((folder for kind, folder in modules if kind == "LogitScore"), None)
    return None if folder is None else checkpoint.read_config(str(Path(folder, "config.json")))


def with_settings(checkpoint: Checkpoint, pooling: Pooling) -> Pooling:
    """Add what is done to a text before it is tokenised, and to the result."""
    settings, text = checkpoint.read_config(_SETTINGS), checkpoint.read_config(_INPUT)
    for key in ("query_length", "document_length", "query_expansion"):
        text.require(key, None)
    for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args"):
        text.require(key, {})
    if "message" in text.section("modality_config") and not pooling.chat_pairs:
        text.refuse("modality_config", "engine does not put texts in a chat template")
    named = settings.nested("prompts")
    prompts = {name: named.text(name) or "" for name in named.values}
    if (default := settings.text("default_prompt_name")) not in (None, *prompts):
        settings.refuse("default_prompt_name", "that is not among its prompts")
    pooling = replace(
        pooling,
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
        dimensions=settings.count_or_none("truncate_dim"),
        lower_case=text.flag("do_lower_case", False),
    )
    if len(pooling.labels) != 1:
        return pooling
    # A cross-encoder's activation has been saved in several places over the years.
    config = checkpoint.read_config("config.json")
    places = settings, config.nested("sentence_transformers"), config
    for key, file in product(("activation_fn", "sbert_ce_default_activation_function"), places):
        if file.has(key):
            sigmoid = _activation(file, key, ("Identity", "Sigmoid"))
            return replace(pooling, squash="sigmoid" if sigmoid else None)
    return pooling


def longest_text(checkpoint: Checkpoint, context: int) -> int:
    """In tokens: what the model was trained for, where that is less than its positions allow."""
    limit = checkpoint.read_config(_INPUT).count_or_none("max_seq_length")
    limit = limit or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return min(limit, context) if type(limit) is int and limit > 1 else context


def _modules(path: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    entries = read_json(path, list)
    try:
        modules = [(each["type"].split("."), Path(each["path"]).parts) for each in entries]
    except (TypeError, KeyError, AttributeError) as error:
        _refuse(path, f"a fault ({error!r})", "it must list modules, each with a type and a path")
    if any(len(folder) > 1 or ".." in folder for _, folder in modules):
        _refuse(path, "a path of several parts", "each module's folder must be in the model's")
    return [
        (name[-1] if name[0] == "sentence_transformers" else ".".join(name), "".join(folder))
        for name, folder in modules
    ]


def _pooling(file: HfConfig) -> Pooling:
    flagged = [mode for key, mode in _MODE_FLAGS.items() if file.flag(key, False)]
    named = file.get("pooling_mode") or flagged or "mean"
    modes: Any = tuple(named) if isinstance(named, list) else (named,)
    if not all(mode in get_args(Mode) for mode in modes):
        file.refuse("pooling_mode", f"engine implements {', '.join(get_args(Mode))}")
    return Pooling(modes, include_prompt=file.flag("include_prompt", True))


def _dense(file: HfConfig, inputs: int, weights: Path) -> Dense:
    file.require("use_residual", False)
    file.require("module_input_name", "sentence_embedding")
    file.require("module_output_name", "sentence_embedding")
    if file.count("in_features") != inputs:
        file.refuse("in_features", f"the module before it gives {inputs}")
    outputs, bias = file.count("out_features"), file.flag("bias", True)
    activation = _activation(file, "activation_function", tuple(_ACTIVATIONS))
    return Dense("linear", inputs, outputs, activation, bias, weights)


def _activation(file: HfConfig, key: str, known: tuple[str, ...]) -> Unary | None:
    name = (file.text(key) or "torch.nn.Tanh").split(".")
    if name[0] != "torch" or name[-1] not in known:
        file.refuse(key, f"engine implements torch.nn's {', '.join(known)}")
    return _ACTIVATIONS[name[-1]]


def _refuse(path: Path, found: str, why: str) -> NoReturn:
    raise EngineError(
        f"{path} has {found}, but {why}. Use another model, or mend the file if it is wrong."
    )
