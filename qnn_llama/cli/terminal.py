"""An interactive chat: its prompt, its line editing and its commands."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from qnn_llama.cli.chat import Chat, note
from qnn_llama.cli.inputs import existing_file, read_schema, read_value
from qnn_llama.errors import QnnLlamaError, UsageError
from qnn_llama.files import user_path
from qnn_llama.runner.sampling.options import CONSTRAINTS, Options
from qnn_llama.runner.session.interface import Session
from qnn_llama.text.tokenizer import Tokenizer, check_template_args

HELP = """\
/undo                take back the last turn
/retry               answer the last message again
/reset               start anew, with the same system prompt
/system [TEXT]       show or replace the system prompt
/set [NAME [VALUE]]  show the options, clear one, or set one, as in /set temperature 0.7
/schema [FILE]       hold replies to a JSON schema, or stop that
/adapter [NAME]      go on with an adapter, or with none
/image FILE          attach an image to the next message
/save FILE           save the conversation and its cache
/load FILE           restore them
/quit                leave, as Ctrl-D does
Ctrl-C ends a reply. End a line with \\ to go on in the next. Begin with // to send a /."""


@dataclass(frozen=True)
class Terminal:
    chat: Chat
    tokenizer: Tokenizer
    open_session: Callable[..., Session]  # takes an adapter

    def interact(self, engine: str) -> None:
        with suppress(ImportError):
            import readline  # importing it gives input() line editing and history

            for message in self.chat.session.messages:  # of a session that is resumed
                if message["role"] == "user" and isinstance(message["content"], str):
                    readline.add_history(message["content"].replace("\0", ""))

        note(f"Chatting on the {engine} engine. /help lists the commands.")
        while True:
            try:
                line = _ask()
                if line.strip() in ("/quit", "/exit"):
                    return
                if line.startswith("/") and not line.startswith("//"):
                    if report := self._command(*line.strip().split(maxsplit=1)):
                        note(report)
                elif line.strip():
                    self.chat.answer(line.removeprefix("/"))
            except EOFError:
                note("")
                return
            except KeyboardInterrupt:
                note("\nType /quit or Ctrl-D to leave.")
            except (QnnLlamaError, OSError) as error:
                note(f"error: {error}")

    def _command(self, name: str, argument: str = "") -> str:
        """Carries a command out, and returns what to tell the user."""
        chat, session = self.chat, self.chat.session
        if chat.raw and name in ("/undo", "/retry", "/system", "/image"):
            raise UsageError(f"With --raw there are no messages, which {name} needs.")
        match name, bool(argument):
            case "/help", _:
                return HELP
            case "/undo", False:
                return self._changed(f"Took back: {session.undo()}")
            case "/retry", False:
                if not (messages := session.messages) or messages[-1]["role"] != "assistant":
                    raise UsageError("There is no reply to retry.")
                chat.answer(messages[:-1])
                return ""
            case "/reset", False:
                session.reset()
                return self._changed("The conversation is empty again.")
            case "/system", _:
                return self._system(argument)
            case "/set", _:
                return self._set(*re.split(r"\s*=\s*|\s+", argument, maxsplit=1))
            case "/schema", _:
                return self._schema(argument)
            case "/adapter", _:
                with ExitStack() as unless_copied:
                    other = unless_copied.enter_context(self.open_session(adapter=argument or None))
                    other.copy_from(session)
                    unless_copied.pop_all()
                chat.session, other.template_args = other, session.template_args
                session.close()
                adapter = f"the adapter {argument}" if argument else "no adapter"
                return self._changed(f"Going on with {adapter}.")
            case "/image", True:
                chat.images.append(existing_file(_unquoted(argument)))
                return f"The next message has {len(chat.images)} image(s)."
            case "/save", True:
                session.save(path := user_path(_unquoted(argument)))
                return f"Saved to {path}."
            case "/load", True:
                session.restore(path := user_path(_unquoted(argument)))
                report = f"Restored {len(session.tokens)} tokens from {path}."
                if chat.file and chat.file.resolve() != path.resolve():
                    report += f"\n{chat.file} keeps the earlier conversation. Use /save for this one."
                    chat.file = None
                return report
        raise UsageError(f"The commands are:\n{HELP}")

    def _system(self, text: str) -> str:
        messages = self.chat.session.messages
        if not text:
            prompts = (str(message["content"]) for message in messages if message["role"] == "system")
            return next(prompts, "There is no system prompt.")
        others = [message for message in messages if message["role"] != "system"]
        self.chat.session.messages = [{"role": "system", "content": text}, *others]
        return self._changed("The system prompt is replaced.")

    def _schema(self, given: str) -> str:
        schema = None
        if given:
            schema = read_value(given) if given.startswith("{") else read_schema(_unquoted(given))
        self.chat.options |= dict.fromkeys(CONSTRAINTS) | {"json_schema": schema}
        return "Replies now follow the schema." if given else "Replies are free text."

    def _set(self, name: str = "", text: str = "") -> str:
        chat, name = self.chat, name.replace("-", "_")
        if name and name not in Options.model_fields and self.tokenizer.template_reads(name):
            arguments = {key: value for key, value in chat.session.template_args.items() if key != name}
            check_template_args(arguments := arguments | ({name: read_value(text)} if text else {}))
            chat.session.template_args = arguments
        elif name:
            is_text = name == "regex" or (name == "stop" and not text.startswith(("[", '"')))
            options = chat.options | {name: None if not text else text if is_text else read_value(text)}
            Options.parse(options)
            chat.options = options
        current = Options.parse(chat.options, self.tokenizer.spec.generation)
        shown = current.model_dump(include={name} if name else None) | chat.session.template_args
        return "\n".join(f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in shown.items())

    def _changed(self, report: str) -> str:
        self.chat.keep()
        return report


def _unquoted(path: str) -> str:
    """A terminal puts quotes around a file that is dropped on it."""
    return path[1:-1] if len(path) > 2 and path[0] == path[-1] and path[0] in "'\"" else path


def _ask() -> str:
    lines = [_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _line(". ")
    return "\n".join(lines)


def _line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
