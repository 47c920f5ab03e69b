"""Small chat templates, each with the habits of a family of real ones."""

from tests.tiny import CHAT_TEMPLATE

DESCRIBES = (
    '{% if tools %}Write <think> and <tool_call>{"name": .., "arguments": ..} for {{ tools }}\n{% endif %}'
    "{% for one in messages if one.role != 'system' or one is sameas messages[0] %}"
    "<|im_start|>{{ one.role }}\n{{ one.content if one.content is string }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
"""Like SmolLM3's, it describes calls and reasoning, but renders only text content and the first system message."""

XML = (
    "{{ tools | tojson if tools }}{% for one in messages %}"
    "{{ raise_exception('a late system message') if one.role == 'system' and not loop.first }}"
    "<|im_start|>{{ one.role }}\n"
    "{% if one.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ one.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ one.content | trim }}"
    "{% for call in one.tool_calls %}{{ '\n' if one.content or not loop.first }}"
    "<tool_call>\n<function={{ call.function.name }}>\n{% for name, value in call.function.arguments | items %}"
    "<parameter={{ name }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)
"""Like Qwen3.5's, it writes calls as XML, opens the reasoning, and keeps that only since the user last spoke."""

THREE_ROLES = CHAT_TEMPLATE.replace("in messages", "in messages if message.role in ['system', 'user', 'assistant']")
"""Like ERNIE's, it knows nothing of tools."""

ALTERNATES = (
    "{% for one in messages %}{{ raise_exception('out of turn') if one.role != loop.cycle('user', 'assistant') }}"
    "[{{ one.content }}]{% endfor %}"
)

FIRST_CALL = (
    "{% for one in messages %}{{ one.role }}: {% if one.tool_calls %}{{ one.tool_calls[0].function.name }}"
    "{{ one.tool_calls[0].function.arguments }}{% else %}{{ one.content }}{% endif %}\n{% endfor %}"
)
"""It shows a message's first call and nothing else of it, and expects the arguments as text."""
