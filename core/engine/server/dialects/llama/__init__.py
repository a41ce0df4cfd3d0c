"""llama-server's routes beyond OpenAI's."""

from engine.server.dialects.llama.infill import InfillRequest, fill_in
from engine.server.endpoint import Dialect, Endpoint

_EXAMPLE = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16}

DIALECT = Dialect([Endpoint("POST", "/infill", fill_in, InfillRequest, _EXAMPLE)])
