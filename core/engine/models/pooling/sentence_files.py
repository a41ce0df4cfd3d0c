"""The files that sentence-transformers saves beside a model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from engine.models.pooling.spec import Dense, Mode, Pooling
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.checkpoints.checkpoint import Checkpoint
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


class _File:
    """One JSON object, in which a null counts as a missing key."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.path = checkpoint.folder / name
        self.values = {k: v for k, v in checkpoint.read_json(name).items() if v is not None}

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value: Any = self.values.get(key, default)
        below_one = isinstance(value, int) and kind is int and value < 1
        if key in self.values and (type(value) is not kind or below_one):
            what = "whole number above 0, with no point or quotes" if kind is int else kind.__name__
            self.refuse(key, f"it must be a {what}")
        return value

    def require(self, **only: object) -> None:
        for key, value in only.items():
            if self.values.get(key, value) != value:
                self.refuse(key, "engine does not implement that")

    def refuse(self, key: str, why: str) -> NoReturn:
        _refuse(self.path, f"{key} = {self.values.get(key)!r:.80}", why)


def read_modules(checkpoint: Checkpoint, hidden: int, pooling: Pooling | None) -> Pooling:
    """Follow modules.json. A classifier brings its own `pooling`, and may have no more modules."""
    path = checkpoint.folder / "modules.json"
    classifies, size = pooling is not None, hidden
    for index, (kind, folder) in enumerate(_modules(path)):
        file = _File(checkpoint, str(Path(folder, "config.json")))
        follows = pooling is not None and not classifies and pooling.squash is None
        if index == 0 and kind == "Transformer" and not folder:
            continue
        if index == 1 and kind == "Pooling" and not classifies:
            pooling = _pooling(file)
            size *= len(pooling.modes)
        elif kind == "Dense" and pooling and follows:
            pooling = replace(pooling, dense=(*pooling.dense, _dense(file, size)))
            size = pooling.dense[-1].outputs
        elif kind == "Normalize" and pooling and follows:
            pooling = replace(pooling, squash="normalize")
        else:
            order = "a Transformer in the model's own folder, a Pooling, any Dense, and a Normalize"
            _refuse(path, f"{kind} as module {index}", f"engine implements {order}")
    if pooling is None:
        _refuse(path, "no Pooling module", "engine gives one vector for each text")
    return pooling


def with_settings(checkpoint: Checkpoint, pooling: Pooling) -> Pooling:
    """Add what is done to a text before it is tokenised, and to the result."""
    settings, text = _File(checkpoint, _SETTINGS), _File(checkpoint, _INPUT)
    text.require(query_length=None, document_length=None, query_expansion=None)
    for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args"):
        text.require(**{key: {}})
    if "message" in text.get("modality_config", dict, {}):
        text.refuse("modality_config", "engine does not put texts in a chat template")
    prompts = {name: text or "" for name, text in settings.get("prompts", dict, {}).items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        settings.refuse("prompts", "each must be a string")
    if (default := settings.get("default_prompt_name", str)) not in (None, *prompts):
        settings.refuse("default_prompt_name", "that is not among its prompts")
    pooling = replace(
        pooling,
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        dimensions=settings.get("truncate_dim", int),
        lower_case=text.get("do_lower_case", bool, False),
    )
    if len(pooling.labels) != 1:
        return pooling
    # A cross-encoder's activation has been saved in three places over the years.
    config = _File(checkpoint, "config.json")
    config.values |= config.get("sentence_transformers", dict, {})
    places = [(settings, "activation_fn"), (config, "activation_fn")]
    for file, key in (*places, (config, "sbert_ce_default_activation_function")):
        if key in file.values:
            sigmoid = _activation(file, key, ("Identity", "Sigmoid"))
            return replace(pooling, squash="sigmoid" if sigmoid else None)
    return pooling


def longest_text(checkpoint: Checkpoint, context: int) -> int:
    """In tokens: what the model was trained for, where that is less than its positions allow."""
    limit = _File(checkpoint, _INPUT).get("max_seq_length", int)
    limit = limit or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return min(limit, context) if type(limit) is int and limit > 1 else context


def _modules(path: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    try:
        entries = json.loads(path.read_text(encoding="utf-8-sig"))
        modules = [(each["type"].split("."), Path(each["path"]).parts) for each in entries]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        _refuse(path, f"a fault ({error!r})", "it must list modules, each with a type and a path")
    if any(len(folder) > 1 or ".." in folder for _, folder in modules):
        _refuse(path, "a path of several parts", "each module's folder must be in the model's")
    return [
        (name[-1] if name[0] == "sentence_transformers" else ".".join(name), "".join(folder))
        for name, folder in modules
    ]


def _pooling(file: _File) -> Pooling:
    if not file.values:
        _refuse(file.path, "no content", "modules.json names it")
    flagged = [mode for key, mode in _MODE_FLAGS.items() if file.get(key, bool)]
    named: Any = file.values.get("pooling_mode") or flagged or "mean"
    modes: Any = tuple(named) if isinstance(named, list) else (named,)
    if not all(mode in get_args(Mode) for mode in modes):
        file.refuse("pooling_mode", f"engine implements {', '.join(get_args(Mode))}")
    return Pooling(modes, include_prompt=file.get("include_prompt", bool, True))


def _dense(file: _File, inputs: int) -> Dense:
    vector = "sentence_embedding"
    file.require(use_residual=False, module_input_name=vector, module_output_name=vector)
    if file.get("in_features", int) != inputs:
        file.refuse("in_features", f"the module before it gives {inputs}")
    outputs = file.get("out_features", int) or file.refuse("out_features", "it is needed")
    file.values.setdefault("activation_function", "torch.nn.Tanh")
    activation = _activation(file, "activation_function", tuple(_ACTIVATIONS))
    weights = file.path.with_name("model.safetensors")
    return Dense("linear", inputs, outputs, activation, file.get("bias", bool, True), weights)


def _activation(file: _File, key: str, known: tuple[str, ...]) -> Unary | None:
    name = file.get(key, str).split(".")
    if name[0] != "torch" or name[-1] not in known:
        file.refuse(key, f"engine implements torch.nn's {', '.join(known)}")
    return _ACTIVATIONS[name[-1]]


def _refuse(path: Path, found: str, why: str) -> NoReturn:
    raise EngineError(
        f"{path} has {found}, but {why}. Use another model, or mend the file if it is wrong."
    )
