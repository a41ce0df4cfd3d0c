"""Check a folder of published configs: `python -m tools.model_configs FOLDER`.

Its files are named OWNER--MODEL_config.json, with OWNER--MODEL_hf_quant_config.json beside some.
For each: whether transformers can build it, whether engine accepts it, and, if both, the parity
test on a tiny random model that is shrunk from it. `--save` writes what docs/models.md shows.
"""

import argparse
import json
import logging
import shutil
import sys
import tempfile
import traceback
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from docs.models_page import SURVEY
from engine import EngineError
from engine.executor.inspection import describe_setup
from engine.models.hf_config import read_json
from engine.models.registry import architecture
from engine.models.transformers_tier import tiny
from engine.models.transformers_tier.refusal import summary
from engine.plugin import Config
from tests.support.families import assert_parity

_CONFIG, _QUANTIZATION = "_config.json", "_hf_quant_config.json"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="A pattern for names, such as *Qwen3.5*.")
    parser.add_argument("--least", type=float, default=0.9, help="The share that must be accepted.")
    parser.add_argument("--keep", type=Path, help="A folder in which to leave the tiny models.")
    parser.add_argument("--trace", action="store_true", help="Show where a failure happened.")
    parser.add_argument("--save", action="store_true", help=f"Write {SURVEY.name}.")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob(arguments.only + _CONFIG))
    if not (paths := [path for path in paths if not path.name.endswith(_QUANTIZATION)]):
        parser.error(f"{arguments.folder} has no file named {arguments.only}{_CONFIG}")
    if arguments.save and arguments.only != "*":
        parser.error("--save is for a whole folder: leave out --only")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        survey = Survey(arguments.keep or Path(scratch), arguments.trace)
        rows = [survey.row(path) for path in paths]
    built = [row for row in rows if not row["not_built"]]
    accepted = sum(not row["refusal"] for row in built)
    failed = [row for row in rows if row["parity"] not in (None, "passes")]
    print(
        f"\n{len(rows)} configs. transformers builds {len(built)}, of which engine accepts "
        f"{accepted}. {len(failed)} fail the parity test."
    )
    if arguments.save:
        result = {"version": 1, "transformers": version("transformers"), "configs": rows}
        SURVEY.write_text(json.dumps(result, indent=1) + "\n")
    return bool(failed) or accepted < arguments.least * len(built)


class Survey:
    def __init__(self, scratch: Path, trace: bool) -> None:
        self._scratch = scratch
        self._trace = trace
        self._parity = cache(self._run_parity)  # Many configs shrink to the same.

    def row(self, path: Path) -> dict:
        name, values = path.name.removesuffix(_CONFIG), read_json(path)
        (folder := self._scratch / name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / "config.json")
        if (beside := path.with_name(name + _QUANTIZATION)).exists():
            shutil.copyfile(beside, folder / "hf_quant_config.json")
        row = {
            "name": name.replace("--", "/"),
            "architecture": architecture(values),
            "not_built": self._failure(build_in_transformers, values),
            "tier": None,
            "refusal": None,
            "parity": None,
        }
        try:
            row["tier"] = describe_setup(Config(str(folder), platform="cpu")).tier
        except EngineError as error:
            row["refusal"] = str(error).replace(str(folder), "MODEL")
        if not (row["refusal"] or row["not_built"]):
            row["parity"] = self._parity(json.dumps(tiny.tiny_values(values), sort_keys=True))
        facts = [f"{key}: {value}" for key, value in list(row.items())[2:] if value]
        print(f"{row['name']} ({row['architecture']}): {'; '.join(facts)}", flush=True)
        return row

    def _run_parity(self, text: str) -> str:
        values = json.loads(text)
        folder = self._scratch / f"tiny-{self._parity.cache_info().misses}-{architecture(values)}"

        def run() -> None:
            reference = tiny.save_tiny(values, folder)
            assert_parity(folder, reference=reference, kv_cache_memory_bytes=128 << 20)

        return f"fails: {why}" if (why := self._failure(run)) else "passes"

    def _failure(self, function, *arguments) -> str | None:
        try:
            function(*arguments)
        except Exception as error:
            if self._trace:
                traceback.print_exc()
            return summary(error)
        return None


def build_in_transformers(values: dict) -> None:
    """Raises unless it makes a model, and one of the sizes that the file gives."""
    model_class = tiny.generating_class(values)
    config = tiny.read_config(model_class.config_class, values)
    if config.get_text_config() is not config and "text_config" not in values:
        for key, value in values.items():
            if type(value) is int and getattr(config.get_text_config(), key, value) != value:
                raise ValueError(f"{model_class.__name__} does not read this file's {key}")
    with torch.device("meta"):
        tiny.build_module(model_class, values)


if __name__ == "__main__":
    sys.exit(main())
