"""A checkpoint's tokenizer with its chat template, special tokens and stop ids."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors
from tokenizers.models import BPE

from qnn_llama.checkpoint.config.settings import Settings, read_settings, reading, refuse_settings
from qnn_llama.checkpoint.config.wrappers import is_wrapper
from qnn_llama.checkpoint.vocabularies import read_vocabulary
from qnn_llama.errors import CheckpointError, UsageError
from qnn_llama.text.generation_config import read_generation
from qnn_llama.text.spec import Generation, TokenizerSpec
from qnn_llama.text.template import render

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    TOOL_TEMPLATE_FILE,
)
# Settings of tokenizer_config.json that change ids or text in transformers, and that must be off.
_UNSUPPORTED = (
    "split_special_tokens",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
# transformers acts on fix_mistral_regex only for these, and only if its version 4 saved them.
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_REMOVE_THEM = "Remove them from the file, to get replies without them."
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")

# For Meta's own files, which have no template: the special tokens that show each of our own formats.
_FORMATS = {
    "llama3.jinja": {"<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"},
    "llama2.jinja": {"<s>", "</s>"},
}
# A fine-tune that added one of these tokens has a chat format of its own, which we can't guess.
_OWN_TURNS = {"<|im_start|>", "<|user|>", "<start_of_turn>"}
_USUAL_TOKENS = {"bos_token": ("<|begin_of_text|>", "<s>"), "eos_token": ("<|end_of_text|>", "</s>")}


def read_tokenizer(
    given: Path | None, folders: Sequence[Path], settings: Settings, vocab_size: int, chats: bool
) -> TokenizerSpec | None:
    """Each file comes from the first folder that has it. `chats` says that the weights are Meta's own files."""
    if given is None:
        file = _find(folders, *VOCABULARY_FILES)
    elif given.is_dir():
        file, folders = _find([given], *VOCABULARY_FILES), [given, *folders]
    else:
        file, folders = given, [given.parent, *folders]
    if given and not file:
        raise CheckpointError(f"{given} has no {' or '.join(VOCABULARY_FILES)}. Give the tokenizer's file.")
    if not file:
        return None
    options = _options(folders)
    tokenizer, implied = read_vocabulary(file, options, settings.get("model_type"))
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocab_size:
        raise CheckpointError(
            f"{file} has {size} tokens, but the model has only {vocab_size}. Give its own with --tokenizer."
        )
    options_file = _find(folders, "tokenizer_config.json") or file
    # transformers removes spaces before punctuation only if the vocabulary isn't BPE.
    unsupported = _UNSUPPORTED + ("clean_up_tokenization_spaces",) * (not isinstance(tokenizer.model, BPE))
    saved_by = str(settings.get("transformers_version", 4))
    if settings.get("model_type") in _MISTRAL_TYPES and saved_by.startswith("4"):
        unsupported += ("fix_mistral_regex",)
    refuse_settings(options, filter(options.get, unsupported), str(options_file), _REMOVE_THEM)
    with reading(options_file):
        _add_tokens(tokenizer, options, _side_file(folders, "added_tokens.json"))
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        special = _special_tokens(options, implied, added)
        template, tool_template = _templates(folders, has_processor=is_wrapper(settings))
        metas_ranks = file.suffix != ".json" and implied.get("bos_token") == "<|begin_of_text|>"
        template = template or (_default_template(added) if chats or metas_ranks else None)
        if file.suffix != ".json" or file.name == "vocab.json":
            frame(tokenizer, special, options, adds_bos="bos_token" in implied and file.suffix != ".json")
    ends = [special.get("eos_token"), _end_of_turn(template, special, added)]
    stops = [tokenizer.token_to_id(token) for token in ends if token]
    stops += _end_ids(settings.get("text_config") or {}, "config.json") + _end_ids(settings, "config.json")
    stops += _end_ids(_side_file(folders, "generation_config.json"), "generation_config.json")
    stop_ids = tuple(sorted({stop for stop in stops if stop is not None and 0 <= stop < vocab_size}))
    return TokenizerSpec(
        tokenizer.to_str(),
        chat_template=template,
        special_tokens=special,
        stop_ids=stop_ids,
        tool_template=tool_template,
        generation=_generation(folders, stop_ids),
        embedding_rows=vocab_size,
    )


def _find(folders: Sequence[Path], *names: str) -> Path | None:
    return next((file for folder in folders for name in names if (file := folder / name).exists()), None)


def _side_file(folders: Sequence[Path], name: str) -> Settings:
    return read_settings(file) if (file := _find(folders, name)) else {}


def _options(folders: Sequence[Path]) -> Settings:
    """special_tokens_map.json overrides a tokenizer_config.json that is too old to list its added tokens."""
    config = _side_file(folders, "tokenizer_config.json")
    names = _side_file(folders, "special_tokens_map.json")
    options = names | config if "added_tokens_decoder" in config else config | names
    extra = options.get("extra_special_tokens")
    return options | extra if isinstance(extra, dict) else options


def _generation(folders: Sequence[Path], stop_ids: tuple[int, ...]) -> Generation:
    """Older checkpoints keep these settings in config.json."""
    if not (file := _find(folders, "generation_config.json", "config.json")):
        return Generation()
    settings = read_settings(file)
    with reading(file):
        generation, refused = read_generation(settings, stop_ids)
    refuse_settings(settings, refused, str(file), _REMOVE_THEM)
    return generation


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _named_tokens(options: Settings) -> dict[str, Any]:
    """bos_token and the like. None takes back one that the format implies."""
    return {key: _text(value) for key, value in options.items() if key.endswith("_token")}


def _add_tokens(tokenizer: Tokenizer, options: Settings, listed: Settings) -> None:
    """Fine-tunes list their new tokens beside a vocabulary that may lack them."""
    named = [text for text in _named_tokens(options).values() if text and isinstance(text, str)]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += map(_text, options[key]) if isinstance(options.get(key), list) else []
    present = tokenizer.get_added_tokens_decoder()
    tokens: dict[int, Settings] = {
        int(index): {"content": text, "special": text in named, "normalized": text not in named}
        for text, index in listed.items()
        if int(index) not in present
    }
    tokens |= {int(index): token for index, token in (options.get("added_tokens_decoder") or {}).items()}
    for index, token in sorted(tokens.items()):
        text, flags = token["content"], {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
        if index in present and present[index].content != text:
            continue  # the vocabulary's own name for an id stands
        tokenizer.add_tokens([AddedToken(text, **flags | {"special": flags["special"] or text in named})])
        if tokenizer.token_to_id(text) != index:
            raise ValueError(
                f"it gives {text!r} the id {index}, which doesn't fit the tokenizer's vocabulary"
            )
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in named if text not in added])


def _special_tokens(options: Settings, implied: dict[str, str], added: set[str]) -> dict[str, str]:
    usual = {name: text for name, texts in _USUAL_TOKENS.items() for text in texts if text in added}
    texts = usual | implied | _named_tokens(options)
    return {key: text for key, text in sorted(texts.items()) if isinstance(text, str)}


def frame(tokenizer: Tokenizer, special: dict[str, str], options: Settings, adds_bos: bool) -> None:
    """Set what goes around plain text. A tokenizer.json says that itself, and transformers believes it."""
    bos = [special["bos_token"]] if options.get("add_bos_token", adds_bos) and "bos_token" in special else []
    eos = [special["eos_token"]] if options.get("add_eos_token") and "eos_token" in special else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*bos, "$A", *eos], special_tokens=[(text, tokenizer.token_to_id(text)) for text in bos + eos]
    )


def _templates(folders: Sequence[Path], has_processor: bool) -> tuple[str | None, str | None]:
    """The default template and the one for tools, from the first folder that has any, in transformers' order."""
    names = ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"]
    if has_processor:  # it has an order of its own, and takes no other template for tools
        names = ["processor_config.json", "chat_template.json", *names[:2]]
    for folder in folders:
        for name in names:
            if name.endswith(".jinja"):
                if not (folder / name).exists():
                    continue
                for_tools = not has_processor and _find([folder], TOOL_TEMPLATE_FILE)
                return _read_template(folder / name), _read_template(for_tools) if for_tools else None
            if not (templates := _side_file([folder], name).get("chat_template")):
                continue
            if isinstance(templates, list):
                templates = {entry["name"]: entry["template"] for entry in templates}
            elif not isinstance(templates, dict):
                templates = {"default": templates}
            if "default" not in templates:
                raise ValueError(f"none of its chat templates ({', '.join(templates)}) is named default")
            if not all(isinstance(template, str) for template in templates.values()):
                raise ValueError("its chat_template isn't text")
            return templates["default"], templates.get(
                "tool_use"
            ) if name == "tokenizer_config.json" else None
    return None, None


def _read_template(file: Path) -> str:
    with reading(file):
        return file.read_text(encoding="utf-8-sig")


def _default_template(added: set[str]) -> str | None:
    name = next((name for name, tokens in _FORMATS.items() if tokens <= added), None)
    if not name or added & _OWN_TURNS:
        return None
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _end_of_turn(template: str | None, special: dict[str, str], added: set[str]) -> str | None:
    """The token with which the template closes a reply. Fine-tunes often forget to list it as an end."""
    reply, text = "Seven herons", ""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    with suppress(UsageError):  # chatting reports a broken template, and raw text still works
        variables = {"messages": turns, "tools": None, "documents": None, "add_generation_prompt": False}
        text = render(template or "", special | variables)
    closing = text.partition(reply)[2].lstrip()
    return max((token for token in added if closing.startswith(token)), key=len, default=None)


def _end_ids(settings: Settings, where: str) -> list[int]:
    value = settings.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise CheckpointError(f"eos_token_id in {where} is {value!r}. Make it a number or a list of numbers.")
    return ids
