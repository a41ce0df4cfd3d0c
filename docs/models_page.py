"""The tables of models.md, from the lists that the parity tests run."""

from collections.abc import Iterator

from engine.models.builder.parts import Parts
from engine.models.families import DECODERS
from engine.models.registry import architecture, decoder_spec
from engine.models.transformers_tier.verified import VERIFIED
from engine.worker.kv.cache import layer_kind
from tests.support.families import TINY_FAMILIES, tiny_config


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


def transformers_list() -> str:
    return _code(sorted(VERIFIED))


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
