"""Let a served model call a function, through the `openai` package. Start `make serve` first."""

import json

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
model = client.models.list().data[0].id

WEATHER = {"Paris": "sunny", "Oslo": "snowing"}
tool = {
    "name": "get_weather",
    "description": "The weather in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(WEATHER)}},
        "required": ["city"],
    },
}
request = {"model": model, "tools": [{"type": "function", "function": tool}], "temperature": 0}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

# A model this small seldom calls a tool unasked. With a larger one, leave out `tool_choice`.
reply = client.chat.completions.create(
    **request, messages=messages, tool_choice="required", parallel_tool_calls=False
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    print(call.function.name, call.function.arguments)  # ... get_weather ...
    city = json.loads(call.function.arguments)["city"]
    messages.append({"role": "tool", "tool_call_id": call.id, "content": WEATHER[city]})

reply = client.chat.completions.create(**request, messages=messages, max_tokens=24)
print(reply.choices[0].message.content)
