"""A session of the native runtime on a device, with its cache there and a copy of its State here."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from pydantic import TypeAdapter

from qnn_llama.errors import CacheLost, UsageError
from qnn_llama.files import replacing, user_path
from qnn_llama.model.steps import Floats
from qnn_llama.runner.remote.agent import Agent, Request
from qnn_llama.runner.remote.connection import Connection
from qnn_llama.runner.remote.images import DeviceImages
from qnn_llama.runner.sampling.logprobs import Logprob
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.conversation import Conversation
from qnn_llama.runner.session.interface import File, Model, Session, SessionOptions
from qnn_llama.runner.session.reply import Piece, Reply, Stream
from qnn_llama.runner.session.state import State
from qnn_llama.runner.session.turn import Setup
from qnn_llama.text.messages import Message, checked_messages, image_keys, text_of

_PART_BYTES = 4 << 20
_REPLY, _PIECE, _LOGPROBS = TypeAdapter(Reply), TypeAdapter(Piece), TypeAdapter(list[Logprob])


class RemoteSession(Session):
    _agent: Agent
    _images: DeviceImages
    _close_on_device: Callable[[], Request | None]  # also called when this object is dropped

    def __init__(
        self, model: Model, options: SessionOptions, connection: Connection, owner: saved.Owner
    ) -> None:
        super().__init__(model, options, DeviceImages(owner, self._send_image))
        self._options, self._connection = options, connection
        self._unfinished: list[Request] = []  # the runtime takes one call of a session at a time
        self._cancels: list[Request] = []
        self._replying = False
        self._device_is_ahead = False  # after a stream that was left, whose turn counts
        self._device_is_wrong = False  # after a call that was interrupted, which doesn't
        self._open(*connection.current())

    @property
    def tokens(self) -> list[int]:
        """While a stream is open, they are still those from before it."""
        if self._device_is_ahead:
            with suppress(CacheLost):
                self._settle()
        return super().tokens

    def feed(self, ids: Iterable[int]) -> Floats:
        self._begin()
        with self._changing():
            self._start("feed", ids=self._model.checked_ids(ids)).answer(output=(data := bytearray()).extend)
        return np.frombuffer(data, "<f4")

    def score(self, prompt: str | Iterable[int], top: int = 0) -> list[Logprob]:
        self._begin()
        Options.parse({"logprobs": top})
        with self._changing():
            answer = self._start("score", ids=self._model.prompt_ids(prompt), top=top).answer()
        return _LOGPROBS.validate_python(answer["logprobs"])

    def cancel(self) -> None:
        super().cancel()
        if self._replying:
            self._cancels.append(self._agent.start("cancel", self._handle))

    def forget_date(self) -> None:
        super().forget_date()
        self._device_is_wrong = True

    def undo(self) -> str:
        self._begin()
        with self._changing():
            return str(self._start("undo").answer()["message"])

    def reset(self) -> None:
        self._begin()
        with self._changing():
            if self._system != self._state.system:  # the runtime forgets it whenever its state is set
                self._start("set_messages", messages=self._system).answer()
            self._start("reset").answer()

    def save(self, path: File) -> None:
        self._check_idle()
        self._begin()
        saved.check_writable(file := user_path(path))
        self._prepare()
        with replacing(file) as scratch, scratch.open("wb") as output:
            scratch.chmod(0o600)
            self._start("download").answer(output=output.write)

    def restore(self, path: File) -> None:
        self._begin()
        if not (file := user_path(path)).is_file():
            raise UsageError(f"There is no file {file}. Give the path of a saved session.")
        with self._changing(replaces=True):
            self._upload(file)
            self._images.add_saved(file)

    def copy_from(self, other: Session) -> None:
        if not (isinstance(other, RemoteSession) and other._model is self._model):
            raise UsageError("The other session belongs to another model. Assign its messages instead.")
        self._check_idle()
        other._check_idle()
        self._begin()
        if other is not self:
            other._begin()
            other._prepare()
            with self._changing(replaces=True):
                if other._agent is not self._agent:  # it was lost between the two, with the other's handle
                    raise other._agent.lost()
                self._start("copy_from", other=other._handle).answer()
                self._images.add_from(other._images)

    def _set_messages(self, messages: Sequence[Message]) -> None:
        with self._changing(replaces=True):
            checked = checked_messages(self._images.attach(messages)) if messages else []
            self._start("set_messages", messages=checked).answer()

    def _chat(self, conversation: Conversation, appends: bool, options: dict[str, Any]) -> Stream:
        messages = conversation.state.messages
        options = self._checked(conversation, options) | {
            "tools": conversation.tools,
            "template_args": conversation.template_args,
            "continue_final_message": conversation.continues,
            "images": image_keys(messages[-1:]) if appends else None,
        }
        prompt = {"message": text_of(messages[-1])} if appends else {"messages": messages}
        return self._pieces(prompt, options, conversation)

    def _complete(self, prompt: str | Iterable[int], options: dict[str, Any]) -> Stream:
        self._prepare()
        options = self._checked(ids := self._model.prompt_ids(prompt), options)
        return self._pieces({"text": prompt} if isinstance(prompt, str) else {"ids": ids}, options, None)

    def _checked(self, prompt: Conversation | list[int], options: dict[str, Any]) -> dict[str, Any]:
        """The options as plain values, to which the runtime adds the model's own settings.

        A mistake must raise when a stream is asked for, and the runtime only starts when it is read.
        """
        Setup(self._model, prompt, options, self._slides)
        plain = Options.parse(options).model_dump(exclude_unset=True)
        return plain | ({"seed": plain["seed"] % 2**64} if "seed" in plain else {})

    def _pieces(
        self, prompt: dict[str, Any], options: dict[str, Any], conversation: Conversation | None
    ) -> Stream:
        before, text, reasoning = self._state, "", ""
        try:
            self._start("begin").answer()
            self._replying = self._device_is_wrong = True
            if self._cancelled:
                self.cancel()
            _wait_for(self._cancels)
            request = self._start("generate", prompt=prompt, options=options)
            while (message := request.receive())[0] == "piece":
                piece = _PIECE.validate_python(message[1])
                text, reasoning = text + piece.text, reasoning + piece.reasoning
                self._state = conversation.with_answer(text, reasoning) if conversation else before
                yield piece
                _wait_for(self._cancels)  # or a cancel could lose the race with the next token
                request.respond()
            self._fetch_state()
        except BaseException as ending:
            self.cancel()
            for request in self._unfinished:
                request.stop()
            if isinstance(ending, GeneratorExit):  # the garbage collector may send it, so nothing here waits
                self._device_is_ahead = True
            else:
                self._state = before
            raise
        finally:
            self._replying = False
        yield Piece("", _REPLY.validate_python(message[1] | {"engine": self._model.engine_name}))

    @contextmanager
    def _changing(self, replaces: bool = False) -> Iterator[None]:
        """Around a request that changes the session, or `replaces` its conversation."""
        self._prepare()
        self._device_is_wrong = True
        yield
        self._fetch_state()
        if replaces:
            self._system = self._state.system

    def _prepare(self) -> None:
        """Makes the device's session equal to this one, in a new agent if the last was lost."""
        with suppress(CacheLost):
            self._settle()
        agent, model = self._connection.current()
        if agent is not self._agent:
            self._rebuild(agent, model)
        if self._device_is_wrong:
            self._start("set_state", state=vars(self._state)).answer()
            self._device_is_wrong = False
        if self.template_args != self._opened_with:  # the runtime's are fixed when it opens a session
            handle, close_earlier = self._handle, self._close_on_device
            self._open(agent, model)
            self._device_is_wrong = True
            self._start("copy_from", other=handle).answer()
            self._device_is_wrong = False
            close_earlier()

    def _settle(self) -> None:
        _wait_for(self._unfinished)
        _wait_for(self._cancels)
        if self._device_is_ahead:
            self._device_is_ahead = False
            self._fetch_state()

    def _rebuild(self, agent: Agent, model: int) -> None:
        lost = self._agent
        try:
            self._open(agent, model)
            self._device_is_wrong = True
            self._images.send_again(self._upload, self.adapter)
        except BaseException:
            self._close_on_device()
            self._agent = lost  # so that the next call starts over
            raise

    def _open(self, agent: Agent, model: int) -> None:
        options = vars(self._options) | {"template_args": self.template_args}
        handle = agent.start("open_session", {"model": model, "options": options}).answer()["handle"]
        self._agent, self._handle, self._opened_with = agent, handle, copy.deepcopy(self.template_args)
        self._close_on_device = weakref.finalize(self, agent.start, "close", handle)

    def _start(self, name: str, data: bytes = b"", /, **arguments: Any) -> Request:
        _wait_for(self._unfinished)
        body = {"session": self._handle, **arguments} if arguments else self._handle
        request = self._agent.start(name, body, data)
        self._unfinished.append(request)
        return request

    def _fetch_state(self) -> None:
        self._state, self._device_is_wrong = State(**self._start("state").answer()), False

    def _send_image(self, image: Image) -> None:
        self._start("add_image", image.tobytes(), width=image.width, height=image.height, channels=3).answer()

    def _upload(self, file: Path) -> None:
        with file.open("rb") as source:
            self._start("upload", name=str(file)).answer(iter(partial(source.read, _PART_BYTES), b""))

    def _free(self) -> None:
        self._device_is_ahead = False
        if request := self._close_on_device():
            with suppress(CacheLost):
                request.wait()


def _wait_for(requests: list[Request]) -> None:
    while requests:
        requests[0].wait()
        del requests[0]
