package qnn.llama

import kotlinx.serialization.json.JsonObject

/** What [Session.events] gives: each [Piece] and [ToolResult] as it comes, and last the whole [Reply]. */
sealed interface ChatEvent

/** The next part of a reply, in whole characters. Not all of its fields are empty. */
data class Piece(
    val text: String,
    /** What a reasoning model writes before its answer. */
    val reasoning: String,
    /** Of the tokens since the last piece, if [Options.logprobs] asks for them. */
    val logprobs: List<Logprob>,
) : ChatEvent {
    internal constructor(json: JsonObject) :
        this(json.string("text"), json.string("reasoning"), json.objects("logprobs").map(::Logprob))
}

/** Where the session called its tools, this is what the model wrote after the last of them. */
class Reply internal constructor(
    json: JsonObject,
    /** Of the session's tools, in the order in which they ran for this reply. */
    val toolResults: List<ToolResult> = emptyList(),
) : ChatEvent {
    /** The answer, without the reasoning before it. */
    val text = json.string("text")

    val reasoning = json.string("reasoning")

    /** The calls in [text] of the tools that [Options.tools] offered. */
    val toolCalls = json.objects("tool_calls").map(::ToolCall)

    /** [text] without its tool calls. */
    val content = json.string("content")

    /** The generated ids, without the end token. */
    val tokens = json.ints("tokens")

    /** One for each of [tokens], if [Options.logprobs] asks for them. */
    val logprobs = json.objects("logprobs").map(::Logprob)

    val finishReason = json.enum<FinishReason>("finish_reason")

    /** What [Overflow.SLIDE] dropped to make room for this turn. */
    val droppedTokens = json.int("dropped_tokens")

    /** What computed it. */
    val engine = json.enum<Engine>("engine")

    val stats = Stats(json.child("stats"))

    override fun toString() = text
}

/** How likely the model itself found a token, before any penalty, filter or constraint. */
data class Logprob(
    val token: Int,
    val text: String,
    val logprob: Double,
    /** The likeliest tokens in its place, best first. */
    val top: List<Logprob>,
) {
    internal constructor(json: JsonObject) :
        this(json.int("token"), json.string("text"), json.double("logprob"), json.objects("top").map(::Logprob))
}

enum class FinishReason { STOP, STOP_STRING, LENGTH, CONTEXT_FULL, CANCELLED }

/** What a reply cost. Prefill ends with the first generated token, and every call after it is decode. */
class Stats internal constructor(json: JsonObject) {
    val promptTokens = json.int("prompt_tokens")

    /** The part of the prompt that wasn't cached yet. */
    val prefillTokens = json.int("prefill_tokens")
    val prefillCalls = json.int("prefill_calls")
    val prefillSeconds = json.double("prefill_seconds")
    val generatedTokens = json.int("generated_tokens")
    val decodeCalls = json.int("decode_calls")
    val decodeSeconds = json.double("decode_seconds")

    /** Of a draft model. Their time counts as decoding's. */
    val draftCalls = json.int("draft_calls")

    /** Of images that the session didn't hold yet, and the time that those took. */
    val encodedTiles = json.int("encoded_tiles")
    val imageSeconds = json.double("image_seconds")

    /** False if the seconds are the emulator's, which say nothing about a phone. */
    val timedOnDevice = json.boolean("timed_on_device")

    /** All that the reply moved to and from memory, by the compiler's figures. */
    val ddrBytes = json.long("ddr_bytes")

    /** The whole reply on the pack's chip, by a formula. 0 on the CPU. */
    val estimatedSeconds = json.double("estimated_seconds")
}
