# The conformance suite's sessions. Both runners carry out each case's commands, and must give equal results:
# text, pieces, ids, logits, and the count of each graph's calls. test_conformance.py runs them.
#
# The graphs are hashes of all their inputs, masked slots included, so the caches must be laid out alike too.
# `says` lists the characters and tokens that get high logits. `expect` names what a result must hold, so that
# a case is sure to reach what it is there for. `error` is the kind of error that a command must give.

sampling:
  says: [a, b, c, d, e, f, g, h, " "]
  commands:
    - {chat: Hi, options: {max_new_tokens: 9}, expect: {finish_reason: length}}
    - {complete: ab, options: {max_new_tokens: 9, temperature: 0.7, seed: 1}}
    - {complete: ab, options: {max_new_tokens: 9, temperature: 3, top_k: 3, seed: -5}}
    - {complete: ab, options: {max_new_tokens: 9, temperature: 3, top_p: 0.5, seed: 18446744073709551615}}
    - {complete: ab, options: {max_new_tokens: 9, temperature: 2, min_p: 0.3, seed: 2}}
    - {complete: ab, options: {max_new_tokens: 70, repetition_penalty: 1.4}}

wrong options:
  commands:
    - {chat: Hi, options: {heat: 1}, error: Usage}
    - {chat: Hi, options: {temperature: -1}, error: Usage}
    - {chat: Hi, options: {top_p: 1.5}, error: Usage}
    - {chat: Hi, options: {top_k: 0.5}, error: Usage}
    - {chat: Hi, options: {max_new_tokens: 0}, error: Usage}
    - {chat: Hi, options: {stop: [""]}, error: Usage}
    - {chat: [], error: Usage}
    - {chat: [{role: user}], error: Usage}
    - {complete: [], error: Usage}
    - {feed: [288], error: Usage}
    - {undo: , error: Usage}
    - {restore: missing, error: Usage}
    - {open: {overflow: wrap}, error: Usage}

end token:
  says: [a, b, <|im_end|>]
  commands:
    - {chat: Hi, expect: {finish_reason: stop}}
    - {chat: "<|im_end|> stays text", expect: {finish_reason: stop}}

stop strings:
  says: [a, b, c]
  commands:
    - {complete: x, options: {stop: abc}, expect: {finish_reason: stop_string}}
    - {chat: Hi, options: {stop: [aaab, cbc, bb]}, expect: {finish_reason: stop_string}}
    - {chat: Hi, options: {stop: [aaaaaaaaaa, bbbbbbbbbb, cccccccccc], max_new_tokens: 5}}

parts of characters:
  says: [é, 你, a]
  commands:
    - {chat: Hi, options: {max_new_tokens: 60}}
    - {complete: é, options: {max_new_tokens: 60, stop: é}}

drafts:
  says: [a, b]
  commands:
    - {chat: ab ab ab, options: {max_new_tokens: 60}, expect: {speculated: true}}
    - {chat: ba, options: {max_new_tokens: 20, temperature: 2, seed: 3}, expect: {speculated: true}}
    - {save: chat}
    - {complete: ab, options: {max_new_tokens: 20, speculate: false}, expect: {speculated: false}}
    - {restore: chat}
    - {feed: [1, 2, 3]}

schemas:
  says: [a, b, '"', "1", ",", "]"]
  commands:
    - chat: Hi
      options:
        json_schema:
          type: object
          properties: {name: {type: string, maxLength: 5}, tags: {type: array, items: {enum: [1, 11]}, maxItems: 3}}
          required: [name, tags]
          additionalProperties: false
      expect: {finish_reason: stop}
    - {complete: x, options: {json_schema: {type: integer, maximum: 500, minimum: 0}, temperature: 2, seed: 1}}
    - {complete: x, options: {json_schema: {type: colour}}, error: Usage}
    - {complete: x, options: {json_schema: {name: an example}}, error: Usage}
    - {complete: x, options: {json_schema: {allOf: [&p {pattern: a}, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p, *p]}}, error: Usage}
    - {complete: x, options: {json_schema: {$ref: "#/nowhere"}}, error: Usage}

editing:
  says: [a, b, c]
  commands:
    - {open: {system: Brief., token_by_token: true}}
    - {chat: One, options: {max_new_tokens: 5}}
    - {chat: Two, options: {max_new_tokens: 30}, cancel_after: 3, expect: {finish_reason: cancelled}}
    - {undo: }
    - {chat: Three, options: {max_new_tokens: 5}}
    - {chat: [{role: user, content: Anew}], options: {max_new_tokens: 5}}
    - {reset: }
    - {save: empty}
    - {chat: Four, options: {max_new_tokens: 5}}
    - {restore: empty}

a full context:
  says: [a, b, c]
  commands:
    - {chat: Hi, expect: {finish_reason: context_full}}
    - {chat: More, error: ContextOverflow}
    - {feed: [1, 2], error: ContextOverflow}

sliding:
  says: [a, b, c]
  commands:
    - {open: {system: Brief., overflow: slide}}
    - {chat: One, options: {max_new_tokens: 30}}
    - {chat: Two, options: {max_new_tokens: 30}}
    - {chat: Three, options: {max_new_tokens: 60}, expect: {slid: true}}
    - {chat: Four, expect: {finish_reason: context_full}}
    - {complete: x, options: {max_new_tokens: 300}, expect: {slid: true}}
    - {feed: &many [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25]}
    - {feed: *many}

choice and regex:
  says: [a, b, y, "n"]
  commands:
    - {chat: Hi, options: {choice: [yes sir, 'no "way"', é]}, expect: {finish_reason: stop}}
    - {complete: x, options: {regex: "[ab]{3}-<\\|im_end\\|>-[ab]"}, expect: {finish_reason: stop, speculated: true}}
    - {chat: Hi, options: {choice: [a], regex: a}, error: Usage}
    - {chat: Hi, options: {choice: []}, error: Usage}
    - {chat: Hi, options: {regex: "("}, error: Usage}

bias, penalties and logprobs:
  says: [a, b, c, é, <|im_end|>]
  commands:
    - {complete: x, options: {max_new_tokens: 12, logit_bias: {"88": 100}}, expect: {text: yyyyyyyyyyyy}}
    - {complete: x, options: {max_new_tokens: 30, logit_bias: {"258": -100}, frequency_penalty: 0.7, presence_penalty: -1}}
    - {chat: Hi, options: {logprobs: 3, temperature: 2, seed: 1, repetition_penalty: 1.2}, expect: {finish_reason: stop}}
    - {chat: Hi, options: {logit_bias: {"288": 1}}, error: Usage}
    - {chat: Hi, options: {logprobs: 21}, error: Usage}

special tokens in a reply:
  says: [a, <|im_start|>]
  commands:
    - {complete: x, options: {stop: <|im_start|>a}, expect: {finish_reason: stop_string}}
    - {chat: Hi, options: {max_new_tokens: 9, skip_special_tokens: false}}
    - {chat: Hi, options: {max_new_tokens: 9}}

reasoning:
  model: may think
  says: [a, " ", <think>, </think>]
  commands:
    - {chat: &hi [{role: user, content: Hi}], options: {max_new_tokens: 20, logit_bias: &think {"259": 9, "260": -9}}, expect: {reasoned: true}}
    - {chat: *hi, options: {reasoning_budget: 4, choice: ["yes"], logit_bias: *think}, expect: {text: "yes", reasoned: true}}
    - {chat: *hi, options: {choice: ["yes"], template_args: {enable_thinking: false}}, expect: {reasoned: false}}
    - {chat: [{role: user, content: Hi}, {role: assistant, content: <think>So}], options: {max_new_tokens: 20, continue_final_message: true}}
    - {chat: *hi, options: {continue_final_message: true}, error: Usage}
    - {chat: *hi, options: {template_args: {messages: []}}, error: Usage}
    - {complete: x, options: {reasoning_budget: 1}, error: Usage}

reasoning whose tags take several tokens:
  model: spells its tags
  says: [<, a]
  commands:
    - {chat: *hi, options: {reasoning_budget: 4, choice: ["yes"], logit_bias: {"27": 9}}, expect: {text: "yes", reasoned: true}}
    - {chat: *hi, options: {choice: [<b>], logit_bias: {"27": 9}}, expect: {text: <b>, reasoned: false}}

tool calls:
  model: tools
  commands:
    - chat: Hi
      options:
        tools: &tools [{type: function, function: {name: f}}]
        choice: ['So <tool_call>{"name": "f", "arguments": {"x": 1.0}}</tool_call>']
      expect: {calls: 1, content: So}
    - {chat: More, options: {tools: *tools, max_new_tokens: 2}}
    - {save: calls}
    - {restore: calls}
    - chat: [{role: assistant, content: null, tool_calls: [{function: {name: f, arguments: ""}}]}, {role: tool, content: [{text: a}, {text: b}]}]
      options: {tools: *tools, max_new_tokens: 2}
    - {chat: [{role: assistant, tool_calls: [{function: {name: f, arguments: "[1]"}}]}], error: Usage}
    - {chat: Hi, options: {tools: [{}]}, error: Usage}
    - {chat: Hi, options: {tools: [{function: {name: f, parameters: {properties: {a: {maximum: "5"}}}}}]}, error: Usage}
    - {chat: Hi, options: {tools: [{function: {name: f, input_schema: {anyOf: [{items: {enum: low}}]}}}]}, error: Usage}
    - {chat: Hi, options: {tools: [{function: {name: f, parameters: {$defs: {a: {maxLength: -1}}}}}]}, error: Usage}
    - {chat: Hi, options: {tools: [{function: {name: f, parameters: {required: a}}}]}, error: Usage}
    - {chat: Hi, options: {tools: [{function: {name: f, parameters: "{}"}}]}, error: Usage}
    - chat: Hi
      options:
        tools: [{function: {name: f, parameters: {enum: {}, properties: {maximum: {default: {minimum: a}, required: true}}}}}]
        max_new_tokens: 1

a choice of tool:
  model: tools
  commands:
    - chat: Hi
      options:
        tools: &f_and_g [{function: {name: f, parameters: {properties: {a: {enum: [low]}}, required: [a]}}}, {function: {name: g}}]
        tool_choice: {type: function, function: {name: f}}
      expect: {calls: 1, content: "", finish_reason: stop}
    - {chat: Hi, options: {tools: *f_and_g, tool_choice: g, regex: a}, error: Usage}
    - {chat: Hi, options: {tools: *f_and_g, tool_choice: g}, expect: {calls: 1}}
    - {reset: null}
    - {chat: Hi, options: {tools: *f_and_g, tool_choice: none, choice: ['{"name": "g", "arguments": {}}']}, expect: {calls: 0}}
    - {chat: Hi, options: {tools: *f_and_g, choice: ['{"name": "f", "arguments": {"a": "high"}}']}, expect: {calls: 0}}
    - {chat: Hi, options: {tools: *f_and_g, tool_choice: h}, error: Usage}
    - {chat: Hi, options: {tool_choice: required}, error: Usage}
    - {complete: Hi, options: {tool_choice: required}, error: Usage}

numbers that a float would round:
  commands:
    - {complete: x, options: {json_schema: {const: 1234567890123456789}}, error: Usage}
    - {complete: x, options: {json_schema: {items: {enum: [1, {a: [-1234567890123456789]}]}}}, error: Usage}
    - {complete: x, options: {json_schema: {type: integer, minimum: 1234567890123456789}}, error: Usage}
    - {complete: x, options: {json_schema: {type: integer, exclusiveMaximum: -9007199254740993}}, error: Usage}
    - {complete: x, options: {json_schema: {const: 9007199254740991, default: 1234567890123456789}}, expect: {text: "9007199254740991"}}
    - complete: x
      options: {json_schema: {type: integer, minimum: -9223372036854775808, maximum: 9223372036854775807}, logit_bias: {"24": 99}}
      expect: {text: "999999999999999999"}

adapters:
  model: adapters
  commands:
    - {chat: Hi, options: &short {max_new_tokens: 5}}
    - {save: none}
    - {open: {adapter: first}}
    - {restore: none, error: Usage}
    - {chat: Hi, options: *short}
    - {save: first}
    - {restore: first}
    - {open: {adapter: second}}
    - {restore: first, error: Usage}
    - {chat: Hi, options: *short}
    - {open: {adapter: third}, error: Usage}

the checkpoint's generation_config.json:
  model: generation config
  says: [a, b, c, d]
  commands:
    - {chat: Hi, options: {seed: 1}, expect: {finish_reason: length}}
    - {chat: Hi, options: {seed: 1}, error: Usage}
    - {complete: x, options: {seed: 1, max_new_tokens: 99, logit_bias: {"64": 0}}, expect: {finish_reason: stop_string}}

the links of the sampler chain, under speculation:
  says: [a, b, c]
  commands:
    - {chat: a, options: {max_new_tokens: 12}, expect: {speculated: true}}
    - {complete: b, options: {max_new_tokens: 12, temperature: 3, seed: 1}}
    - {complete: b, options: {max_new_tokens: 9, temperature: 3, top_k: 5, seed: 1}}
    - {complete: b, options: {max_new_tokens: 9, logit_bias: {"70": 3}}}
    - {complete: b, options: {max_new_tokens: 9, logit_bias: {"64": -3}, presence_penalty: 1}}
    - {complete: b, options: {max_new_tokens: 9, presence_penalty: -1}}
    - {complete: b, options: {max_new_tokens: 9, logprobs: 3}}
    - {complete: b, options: {max_new_tokens: 9, regex: "[a-z]{4}[xy]"}}
    - {feed: [1, 2]}

a draft model that is far behind, and lacks some ids:
  model: a draft model
  says: [a, b]
  commands:
    - {complete: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29],
       options: {max_new_tokens: 60}, expect: {asked_the_draft_model: true}}
    - {complete: a, options: {max_new_tokens: 9, speculate: false}, expect: {asked_the_draft_model: false}}
    - {chat: a, options: {max_new_tokens: 9}, expect: {speculated: true, asked_the_draft_model: false}}

every shortcut at once:
  model: every shortcut
  says: [a, b]
  commands:
    - {chat: a, options: {max_new_tokens: 30}, expect: {asked_the_draft_model: true}}
    - {undo: }
    - {chat: b, options: {max_new_tokens: 30, temperature: 1, seed: 2}, expect: {asked_the_draft_model: true}}

snapshots of states:
  model: states
  says: [a, b]
  commands:
    - {open: {system: S}}
    - {save: empty}
    - {chat: a, options: &two {max_new_tokens: 2}, expect: {speculated: false}}
    - {chat: b, options: *two}
    - {undo: }
    - {chat: c, options: *two}
    - {save: chat}
    - {restore: empty}
    - {restore: chat}
    - {undo: }
    - {feed: &pair [1, 2]}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {feed: *pair}
    - {undo: }
    - {chat: d, options: *two}

a ring:
  model: a shared ring
  says: [a, b]
  commands:
    - {chat: a, options: {max_new_tokens: 50}, expect: {speculated: true}}
    - {chat: b, options: *two}
    - {undo: }
    - {save: chat}
    - {chat: c, options: {max_new_tokens: 40}}
    - {undo: }
    - {chat: d, options: *two}
    - {restore: chat}
    - {chat: e, options: *two}
