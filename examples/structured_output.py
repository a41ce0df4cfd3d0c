"""Hold a reply to a pydantic model's schema, and parse it."""

import sys
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from engine import LLM, SamplingParams, StructuredOutputsParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class City(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


# The model is not shown the schema, so the prompt says what to write.
question = "Give the name and the continent of the capital of France, as JSON."
form = StructuredOutputsParams(json=City.model_json_schema())
params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=form)

with LLM(MODEL) as llm:
    [output] = llm.chat([{"role": "user", "content": question}], params)
    print(City.model_validate_json(output.outputs[0].text))  # ... Europe ...
