"""A scripted model with room for an agent's prompts, whose template keeps all that it wrote."""

from tests.support.dialects import staged
from tests.support.models import save_tiny_llama

BLOCK = 32
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def save_agent_model(folder):
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    save_tiny_llama(folder, tokenizer=True, max_position_embeddings=32_768, **small)
    (folder / "agent.jinja").write_text(TEMPLATE)
    return folder


def agent_stage(folder, **server):
    options = {"block_size": BLOCK, "cpu_threads": 1}
    return staged(folder, server, chat_template=str(folder / "agent.jinja"), **options)
