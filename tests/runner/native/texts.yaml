# The conformance suite's texts and conversations. test_texts.py gives them to both runners.

models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM3-3B  # Llama 3's tokenizer, and a template with reasoning, tools and the date
  - HuggingFaceTB/SmolVLM-256M-Instruct
  - allenai/OLMo-2-0425-1B-Instruct
  - ibm-granite/granite-4.0-350m

texts:
  - The ferry leaves at 9:45, and it's back before dark.
  - "  two spaces,\ta tab\r\n\n\nand 1234567 digits "
  - "Größe, e\u0301, 你好, مرحبا, 👩‍🔬 and \0"

conversations:
  a question:
    messages: [&question {role: user, content: " What is 2 + 2?\n"}]
  a system prompt:
    messages: [&system {role: system, content: Be brief.}, *question]
  two turns:
    messages: [*system, *question, &answer {role: assistant, content: "4, or vier: \"größer\" als 3"}, *question]
  a finished conversation:
    messages: [*question, *answer]
    generation_prompt: false
  a reply to continue:
    messages: [*question, {role: assistant, content: "It is "}]
    generation_prompt: false
    continues: true
  reasoning turned off:
    messages: [*question]
    template_args: {enable_thinking: false}
  earlier reasoning:
    messages: [*question, {role: assistant, content: "4", reasoning_content: Two and two.}, *question]
  tools:
    messages: [*system, *question]
    tools: &tools
      - type: function
        function:
          name: weather
          description: The weather in a <city> & its "région"
          parameters:
            type: object
            properties:
              city: {type: string, description: Its name}
              days: {type: number, description: How far ahead, default: 1.0, minimum: 0.001}
              unit: {type: string, description: The scale, enum: [C, F]}
  a tool's result:
    messages:
      - *question
      - role: assistant
        content: ""
        tool_calls:
          - id: call00001
            type: function
            function: {name: weather, arguments: {city: "Köln's", days: 2.0, exact: true, skip: null, at: [1, x]}}
      - {role: tool, name: weather, tool_call_id: call00001, content: '{"degrees": 21}'}
    tools: *tools

jinja:
  - "{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(ensure_ascii=true, separators=[',', ':']) }}"
  - "{% for k, v in messages[1].tool_calls[0].function.arguments.items() %}{{ k }}={{ v }},{{ v | string }}{% endfor %}"
  - "{{ messages[1].tool_calls }}{{ 'x' ~ messages[1].tool_calls[0].function.arguments }}"
  - "{{ messages[0].content.strip().split('+')[-1].rstrip('?').partition('2') | join('|') }}"
  - "{% set n = namespace(seen=0) %}{% for m in messages[::-1] %}{% set n.seen = loop.index %}{% break %}{% endfor %}{{ n.seen }}"
  - "{{ messages | selectattr('role', 'equalto', 'tool') | map(attribute='name') | list | length }}"
  - "  {% generation %}\r\n{{ none is iterable }} {{ missing is defined }} {{ 7 // 2 }} {{ 7 / 2 }}{% endgeneration %}\n"
  - "{{ 1e-7 }} {{ 1e22 | string }} {{ 2.0 }} {{ true }} {{ none | trim }} {{ missing | string }} {{ 'xax' | trim('x') }}"
  - "{{ '\\x1c a'.strip() }}{{ '\\x1c a' | trim }} {{ 'éab'.index('a') }} {{ [1, 2].index(2) }} {{ 'é'.rjust(3, '.') }}"
  - "{{ ' a  bé c '.split() }} {{ 'a b c'.split(' ', maxsplit=1) }} {{ ' a bé c '.rsplit(none, 1) }} {{ 'aaa'.rsplit('aa') }}"
  - "{% set comma = joiner(',') %}{{ comma() }}{{ comma() }} {{ 'abcdefghijklmnop qrs' | truncate(length=9) }}"
  - "{{ \"it's o'CLOCK-ish 2nd éA ßa ΟΔΟΣ\".title() }} {{ 'a b' | title }} {{ '<a href=\"/\">&\\'' | e | escape }} {{ 1.0 | e }}"
  - "{% for n in range(6) %}{{ 'é' | center(n) }}|{{ 'ab'.center(n, '*') }}|{{ '-1'.zfill(n) }}|{{ 'a'.zfill(n) }}{% endfor %}{{ 7 | center }}"

runaway:
  - "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
  - "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"
  - "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}"

calls:
  - '{"name": "weather", "arguments": {"city": "é]}</tool_call>", "days": 1e-7}}'
  - '[{"name": "weather", "parameters": "{\"days\": 2.0}"}, {"name": "weather", "arguments": {}}]'
  - '{"name": "unknown", "arguments": {}}'
  - 'weather[CALL_ID]a1[ARGS] {"city": "12"}'
  - |-
    [weather(city='K\xf6ln\'s\n' "]", days=-2.5, at=(1,), one=(1), more={'a': [True, null], 3: None},), weather()]
  - "[,weather(, city='a',, days=1) weather()]"
  - "[weather(city='a' days=1)]"
  - "weather(city='a')\nweather() and"
  - "[weather('Köln')]"
  - "[weather(city=__import__('os'))]"
  - "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n12\n</parameter><parameter=x>True</parameter></function>"
  - "call:weather{city:QUOTEa:b}QUOTE,more:[true,{a:1}]}"
