"""About how fast a model would run, from its shape and the device's measured peaks."""

from engine.executor import SetupReport
from engine.plugin import Config

# The usual shares of the machine's limit in docs/performance.md.
_DECODE_SHARE, _PREFILL_SHARE = 0.7, 0.45
_MEASURING_BYTES = 3 << 29


def expected_speed(config: Config, setup: SetupReport) -> dict[str, float] | None:
    """Tokens a second for one request in a short context. None: there is no room to measure, or
    the work is not one device's generating of text."""
    from engine.models.hub.finding import find_checkpoint
    from engine.models.registry import model_spec
    from engine_bench.limit import limit_for

    generates = model_spec(find_checkpoint(config, weights=False)).task == "generate"
    if not (generates and setup.fits) or config.workers > 1 or setup.free_bytes < _MEASURING_BYTES:
        return None
    limit = limit_for(config, setup.weight_bytes, setup.kv_bytes_per_token)
    peaks, costs = limit.peaks, limit.costs
    return {
        "decode": _DECODE_SHARE * peaks.read_bytes_per_second / costs.step_bytes,
        "prefill": _PREFILL_SHARE * peaks.ops_per_second / (costs.prompt_ops or costs.output_ops),
    }
