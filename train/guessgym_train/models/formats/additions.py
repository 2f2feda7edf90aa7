"""Jinja that goes before a chat template, to give it what it lacks for tools.

Each part rewrites `messages` before the model's own template renders them. Since the parts are
saved with the tokenizer, a run keeps its format, and servers use it too.
"""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

# A line is such as `wrap(colour: red|blue, sheets: integer): The cost of wrapping paper.`
# `named` has the schemas that a `$ref` can mean. `depth` ends those that refer to themselves.
_SHORT_LISTING = r"""
{%- macro short_type(schema, named, depth) %}
    {%- if schema['$ref'] is defined and depth < 3 %}
        {{- short_type(named.get(schema['$ref'].split('/')[-1], {}), named, depth + 1) }}
    {%- elif schema.const is defined %}
        {{- schema.const }}
    {%- elif schema.enum is defined %}
        {%- for choice in schema.enum %}
            {{- choice if choice is string else choice | tojson }}{{ '' if loop.last else '|' }}
        {%- endfor %}
    {%- elif schema.anyOf is defined or schema.oneOf is defined %}
        {%- for choice in (schema.anyOf or schema.oneOf) %}
            {{- short_type(choice, named, depth) }}{{ '' if loop.last else '|' }}
        {%- endfor %}
    {%- elif schema.properties is defined %}
        {{- '{' ~ short_fields(schema.properties, named, depth) ~ '}' }}
    {%- elif schema.type is not defined %}
        {{- 'any' }}
    {%- elif schema.type == 'array' %}
        {%- set item = schema.get('items') %}
        {{- '[' ~ (short_type(item, named, depth) if item is mapping else 'any') ~ ']' }}
    {%- else %}
        {{- schema.type if schema.type is string else schema.type | join('|') }}
    {%- endif %}
{%- endmacro %}
{%- macro short_fields(properties, named, depth) %}
    {%- for name, schema in properties | items %}
        {%- set kind = short_type(schema, named, depth) %}
        {{- name }}{{ '' if kind == 'string' else ': ' ~ kind }}{{ '' if loop.last else ', ' }}
    {%- endfor %}
{%- endmacro %}
{%- if tools %}
    {%- set listing = namespace(text='Tools:') %}
    {%- for tool in tools %}
        {%- set parameters = tool.function.parameters or {} %}
        {%- set about = (tool.function.description or '').split() | join(' ') %}
        {%- set fields = short_fields(parameters.properties or {}, parameters['$defs'] or {}, 0) %}
        {%- set line = tool.function.name ~ '(' ~ fields ~ ')' %}
        {%- set listing.text = listing.text ~ '\n' ~ line ~ (': ' ~ about if about else '') %}
    {%- endfor %}
    {%- if messages[0].role == 'system' or not TAKES_SYSTEM %}
        {%- set first_content = listing.text ~ '\n\n' ~ messages[0].content %}
        {%- set messages = [{'role': messages[0].role, 'content': first_content}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{'role': 'system', 'content': listing.text}] + messages %}
    {%- endif %}
{%- endif %}
{%- set tools = none %}"""

# A call is `<call>price{"item": "lamp"}`, which llama-server, Ollama and transformers all parse.
# The results come back in one user's turn, each as a line that begins with `<result>`.
_PLAIN_CALLS = r"""
{%- set plain = namespace(chat=[], text='') %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- set plain.text = plain.text ~ '<result>' ~ message.content %}
        {%- if not loop.last and messages[loop.index0 + 1].role == 'tool' %}
            {%- set plain.text = plain.text ~ '\n' %}
        {%- else %}
            {%- set plain.chat = plain.chat + [{'role': 'user', 'content': plain.text}] %}
            {%- set plain.text = '' %}
        {%- endif %}
    {%- elif message.tool_calls %}
        {%- set plain.text = message.content or '' %}
        {%- for call in message.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set written = given if given is string else given | tojson %}
            {%- set plain.text = plain.text ~ '<call>' ~ call.function.name ~ written %}
        {%- endfor %}
        {%- set plain.chat = plain.chat + [{'role': 'assistant', 'content': plain.text}] %}
        {%- set plain.text = '' %}
    {%- else %}
        {%- set plain.chat = plain.chat + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.chat %}"""
_BARE_CALL = "'<call>' ~ call.function.name ~ written"
_WRAPPED_CALL = (
    """'<call>{"name": "' ~ call.function.name ~ '", "arguments": ' ~ written ~ '}</call>'"""
)


def add_short_listing(tokenizer: PreTrainedTokenizerBase, takes_system: bool) -> None:
    """Make the template show each tool as one line at the start of the chat."""
    _prepend(tokenizer, _SHORT_LISTING.replace("TAKES_SYSTEM", str(takes_system).lower()))


def add_plain_calls(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make the template write calls and their results as the text of ordinary turns."""
    _prepend(tokenizer, _PLAIN_CALLS)


def wrap_plain_calls(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a plain call one JSON object, which has its name and its arguments."""
    _rewrite(tokenizer, lambda template: template.replace(_BARE_CALL, _WRAPPED_CALL))


def _prepend(tokenizer: PreTrainedTokenizerBase, jinja: str) -> None:
    _rewrite(tokenizer, lambda template: jinja.lstrip() + template)


def _rewrite(tokenizer: PreTrainedTokenizerBase, change: Callable[[str], str]) -> None:
    own = tokenizer.chat_template
    if isinstance(own, dict):  # such as one for chats with tools, and one for the others
        tokenizer.chat_template = {name: change(each) for name, each in own.items()}
    else:
        tokenizer.chat_template = change(own)
