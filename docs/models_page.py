"""The tables of models.md, from the lists that the parity tests run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from engine.models.builder.parts import Parts
from engine.models.families import DECODERS
from engine.models.registry import architecture, decoder_spec
from engine.worker.kv.cache import layer_kind
from tests.support.families import TINY_FAMILIES, tiny_config
from tests.support.tier import TESTED, UNTRACED

SURVEY = Path(__file__).with_name("model_configs.json")


def native_rows() -> Iterator[list[str]]:
    yield ["Architecture", "Layers tested", "Features that attention backends need"]
    for family in TINY_FAMILIES:
        spec = decoder_spec(values := tiny_config(family))
        spec.build(parts := Parts("float32", spec.context))
        name = architecture(values)
        wrapper = name.replace("ForCausalLM", "ForConditionalGeneration")
        names = [name, wrapper] if wrapper != name and wrapper in DECODERS else [name]
        layers = ["shared KV" if c.source else layer_kind(c.spec) for c in parts.caches]
        layers += ["experts" for matrix in parts.matrices if matrix.role == "router"]
        features = sorted({feature for cache in parts.caches for feature in cache.spec.features})
        yield [_code(names), ", ".join(dict.fromkeys(layers)), _code(features)]


def other_natives() -> str:
    """Those whose text model is in the table under another name, or that have their own tests."""
    listed = "".join(row[0] for row in native_rows())
    return f"Also: {_code([name for name in DECODERS if _code([name]) not in listed])}."


def transformers_lists() -> Iterator[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    for title, traced in (("Tested, and traced", True), ("Tested, and run from Python", False)):
        kinds = (kind for kind in TESTED if (kind not in UNTRACED) == traced)
        names = set(map(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.__getitem__, kinds)) - set(DECODERS)
        yield f"{title}: {_code(sorted(names))}."


def survey_parts() -> Iterator[str | list[list[str]]]:
    """From what `python -m tools.model_configs FOLDER --save` found."""
    result = json.loads(SURVEY.read_text("utf-8"))
    built = [row for row in result["configs"] if not row["not_built"]]
    yield (
        f"Of {len(result['configs'])} published configs, transformers {result['transformers']} "
        f"builds {len(built)}, and engine accepts {sum(not row['refusal'] for row in built)} of "
        "those. For the parity test, each is shrunk from its own config."
    )
    alike: dict[tuple[str, str, str], list[str]] = {}
    for row in result["configs"]:
        parity = row["parity"] or ("no reference" if row["tier"] else "")
        why = re.split(r"\.(?: |$)", (row["refusal"] or "").split("supported: ")[-1])[0]
        key = row["architecture"], row["tier"] or f"refused: {why}", parity.partition(":")[0]
        alike.setdefault(key, []).append(row["name"].rpartition("/")[2])
    rows = [
        [f"`{name}`", names[0] + f" and {len(names) - 1} more" * (len(names) > 1), *outcome]
        for (name, *outcome), names in sorted(alike.items())
    ]
    yield [["Architecture", "Models", "Runs", "Parity test"], *rows]


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
