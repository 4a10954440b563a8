"""Chat templates of our own, one for each way in which models lay out calls and thinking."""

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}{% endif %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_EACH = "{%% for key, value in c.function.arguments.items() %%}%s{%% endfor %%}"
_RAW = "{{ value if value is string else value | tojson }}"
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ "" if loop.last else "," }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ "" if loop.last else "," }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, between="", first="", last="", opening="", top=_TOOLS):
    """Each message is `role:content`, then the calls, then the end token."""
    call, between, first, last = (text.replace("\n", '{{ "\\n" }}') for text in (call, between, first, last))
    return (
        top
        + "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
        + f"{{% if loop.first %}}{first}{{% else %}}{between}{{% endif %}}{call}{{% if loop.last %}}{last}{{% endif %}}"
        + "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:"
        + opening
        + "{% endif %}"
    )


def hermes(opening=""):
    return template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "\n", opening=opening)


CHANNELS = (
    _TOOLS
    + "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}<|start|>assistant to=functions.{{ c.function.name }}"
    "<|channel|>commentary json<|message|>" + _ARGUMENTS + "{% else %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{% endif %}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

FUSSY = (
    "{{ raise_exception('Unknown effort') if reasoning_effort is defined and reasoning_effort != 'high' }}"
    "{{ reasoning_effort }}{% for t in tools or [] %}{{ t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ name + ':' + p.type + ' ' + p.description }}{% endfor %}{% endfor %}{% for m in messages %}"
    "{{ raise_exception('Out of turn') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}"
    "{{ raise_exception('Two preambles') if m.tool_calls and m.content and m.reasoning_content }}"
    "{% for c in m.tool_calls %}{{ raise_exception('No object') if c.function.arguments is string }}{% endfor %}"
    "{% endfor %}" + template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "\n", top="")
)

# The formats that Endstop knows only from these templates.
DERIVED = {
    "parameters": template(
        "<tool_call>\n<function={{ c.function.name }}>\n"
        + _EACH % f"<parameter={{{{ key }}}}>\n{_RAW}\n</parameter>\n"
        + "</function>\n</tool_call>",
        "\n",
    ),
    "pairs": template(
        "<tool_call>{{ c.function.name }}"
        + _EACH % f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{_RAW}</arg_value>"
        + "</tool_call>"
    ),
    "typed": template(
        '<use tool="{{ c.function.name }}" number="{{ loop.index }}">'
        + _EACH % f'<set key="{{{{ key }}}}" raw="{{{{ "yes" if value is string else "no" }}}}">{_RAW}</set>'
        + "</use>",
        first="<uses>",
        last="</uses>",
    ),
    "quoted": template(
        "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>", top=_GEMMA_VALUE + _TOOLS
    ),
    "python": template(
        "{{ c.function.name }}("
        + _EACH % """{{ key }}={{ "'" + value + "'" if value is string else value }}{{ "" if loop.last else ", " }}"""
        + ")",
        ", ",
        "<|calls|>[",
        "]",
    ),
    "fenced": template(f"<|one|>{{{{ c.function.name }}}}\n```json\n{_ARGUMENTS}\n```", "\n", "<|calls|>", top=""),
    "named_ids": template(f"<|one|>{{{{ c.id }}}}<|message|>{_ARGUMENTS}<|end|>", first="<|calls|>"),
    "free_ids": template(f"[TOOL_CALLS]{{{{ c.function.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"),
    "keyed": template(f'{{{{ "{{" }}}}"{{{{ c.function.name }}}}": {_ARGUMENTS}}}', ", ", "<|calls|>[", "]"),
}
SPECIAL_TOKENS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[CALL_ID]", "<|calls|>", "<|one|>", "<|tool_call|>"]
SPECIAL_TOKENS += ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
SPECIAL_TOKENS += ['<|"|>', "<|tool_call>", "<tool_call|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]

TEMPLATES = DERIVED | {
    "hermes": hermes(),
    "llama3": template(f'{{"name": "{{{{ c.function.name }}}}", "parameters": {_ARGUMENTS}}}', "; "),
    "mistral": template(
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id if c.id | length == 9 else raise_exception("Bad id") }}"}',
        ", ",
        "[TOOL_CALLS][",
        "]",
    ),
    "mistral_args": template("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS),
    "channels": CHANNELS,
    "asks_only": template("", top="{% if tools %}Answer <|tool_call|> and a list: {{ tools | tojson }}{% endif %}"),
    "plain": None,
    "thinker": hermes("{% if enable_thinking is false %}<think></think>{% endif %}"),
    "eager_thinker": hermes("<think>\n"),
    "bracket_thinker": hermes("{# [THINK] #}"),  # its tags take several tokens each
    "schema_place": "{% if json_schema %}format: {{ json_schema }}{% endif %}user: {{ messages[0].content }}",
    "no_system": "{{ raise_exception('No system role') if messages[0].role == 'system' else messages[0].content }}",
    "strict_turns": (
        "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
        "{{ raise_exception('Out of turn') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    ),
    "cutter": "{% for m in messages %}<|im_start|>{{ m.content.replace('/off', '') }}<|im_end|>{% endfor %}",
    "forgetful": (  # it has the word "developer", but writes only the last system message
        "{# developer #}{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}|"
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    ),
    "fussy": FUSSY,
    "configured": None,
}
