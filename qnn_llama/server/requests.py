"""The bodies that clients send. What would change a reply and can't be done is refused, not ignored."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, field_validator, model_validator

from qnn_llama.runner.sampling.options import MAX_LOGPROBS
from qnn_llama.server.errors import ApiError
from qnn_llama.server.thinking import ThinkingFields
from qnn_llama.server.unsupported import refuse_unsupported
from qnn_llama.text.messages import is_text

MAX_REPLIES = 256  # prompts times n
# The fields that are a session's options under the same name.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "skip_special_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
}
JsonObject = dict[str, Any]


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonObject | None = None
    own_schema: JsonObject | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def constraint(self) -> JsonObject | None:
        if self.type == "text":
            return None
        if self.json_schema is None:
            if self.own_schema is None and self.type == "json_schema":
                raise ApiError(400, "response_format lacks its json_schema.", param="response_format")
            return {"type": "object"} if self.own_schema is None else self.own_schema
        # Some clients leave out the wrapper, with its name and its "schema" key.
        bare = {key: value for key, value in self.json_schema.items() if key not in ("name", "strict")}
        schema = self.json_schema.get("schema", bare)
        if not isinstance(schema, dict):
            raise ApiError(400, "response_format's schema must be an object.", param="response_format")
        return schema


class StructuredOutputs(BaseModel):
    """vLLM's constraints. The others that it has, such as grammar, are refused."""

    model_config = ConfigDict(extra="allow")

    json_schema: JsonObject | Json[JsonObject] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        if others := [name for name, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{others[0]} isn't supported. Use json, regex or choice")
        return self


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow")
    UNSUPPORTED_HERE: ClassVar[JsonObject] = {}

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: list[str] | None = None
    skip_special_tokens: bool | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: JsonObject | Json[JsonObject] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_harmless_values(cls, body: Any) -> Any:
        """Clients have many ways to say that they set nothing."""
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None or name == "max_tokens"}
        given |= {name: None for name in ("max_tokens", "max_completion_tokens") if given.get(name) == -1}
        given["model"] = given.get("model") if isinstance(given.get("model"), str) else None
        stop = given.get("stop", [])
        if isinstance(stop, str | list):
            texts = [stop] if isinstance(stop, str) else stop
            given["stop"] = [text for text in texts if text not in ("", None)]
        return given | ({"top_k": 0} if given.get("top_k") == -1 else {})

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise ApiError(400, f"{where or 'The body'}: {problem['msg']}.", param=where or None) from None
        refuse_unsupported(request.model_extra or {}, cls.UNSUPPORTED_HERE | {"best_of": request.n})
        return request

    def options(self) -> JsonObject:
        """The keyword arguments of a session's call."""
        outputs = self.structured_outputs
        constraints = [
            ("json_schema", self.response_format and self.response_format.constraint()),
            ("json_schema", {"type": "object"} if outputs.json_object else None),
            *(("json_schema", schema) for schema in (outputs.json_schema, self.guided_json)),
            *(("regex", regex or None) for regex in (outputs.regex, self.guided_regex)),
            *(("choice", choice or None) for choice in (outputs.choice, self.guided_choice)),
        ]
        if len(given := [(name, value) for name, value in constraints if value is not None]) > 1:
            message = "Give only one of response_format, structured_outputs and the guided_ fields."
            raise ApiError(400, message, param="response_format")
        sampling = self.model_dump(include=_OPTIONS, exclude_none=True)
        return sampling | dict(given) | {"max_new_tokens": self.max_tokens}


class CompletionRequest(GenerationRequest):
    UNSUPPORTED_HERE = {"top_logprobs": 0, "chat_template_kwargs": None, "tools": None}

    prompt: list[str] | list[list[int]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_a_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if is_batch else [prompt]

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _check_amounts(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens can be 0 only with echo")
        if len(self.prompt) * self.n > MAX_REPLIES:
            raise ValueError(f"it asks for over {MAX_REPLIES} replies. Send fewer prompts at once")
        return self

    def options(self) -> JsonObject:
        return super().options() | {"logprobs": self.logprobs, "max_new_tokens": self.max_tokens or None}


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[JsonObject] | None = None
    name: str | None = None
    tool_calls: list[JsonObject] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unread(cls, message: Any) -> Any:
        remedies = {
            "function_call": "Use tool_calls",
            "images": "Use image_url parts",
            "audio": "Leave it out",
        }
        for name, remedy in remedies.items():
            if isinstance(message, dict) and message.get(name):
                raise ValueError(f"{name} isn't supported. {remedy}")
        return message

    @field_validator("content")
    @classmethod
    def _check_parts(cls, content: Any) -> Any:
        """A session also takes parts that name a file, and a client mustn't read this machine's."""
        for part in content if isinstance(content, list) else ():
            if not (part.get("type") == "image_url" or is_text(part)):
                raise ValueError("this server reads only text and image_url parts")
        return content

    def for_session(self) -> JsonObject:
        fields = {name: value for name, value in self.model_dump().items() if value}
        return fields | {"role": self.role.replace("developer", "system"), "content": self.content or ""}


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(GenerationRequest, ThinkingFields):
    UNSUPPORTED_HERE = {"add_special_tokens": False}

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    documents: list[JsonObject] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continues:
            raise ValueError("exactly one of add_generation_prompt and continue_final_message can be true")
        return self

    @property
    def continues(self) -> bool:
        """Unless the request says otherwise, a last message from the assistant is one to go on with."""
        if self.continue_final_message is not None:
            return self.continue_final_message
        last = self.messages[-1]
        return last.role == "assistant" and not (last.tool_calls or self.add_generation_prompt)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def options(self) -> JsonObject:
        options: JsonObject = super().options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        if self.must_call and not self.callable_tools():
            raise ApiError(400, "No tool in tools matches tool_choice.", param="tool_choice")
        return options | self.model_dump(include={"tool_choice"})

    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, Tool):
            return [tool for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools
