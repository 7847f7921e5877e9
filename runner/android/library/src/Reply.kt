package qnn.llama

import org.json.JSONObject

/** The next part of a reply, in whole characters. Not all of its fields are empty. */
data class Piece(
    val text: String,
    /** What a reasoning model writes before its answer. */
    val reasoning: String,
    /** Of the tokens since the last piece, if [Options.logprobs] asks for them. */
    val logprobs: List<Logprob>,
) {
    internal constructor(json: JSONObject) :
        this(json.getString("text"), json.getString("reasoning"), json.objects("logprobs", ::Logprob))
}

class Reply internal constructor(json: JSONObject) {
    /** The answer, without the reasoning before it. */
    val text: String = json.getString("text")

    val reasoning: String = json.getString("reasoning")

    /** The calls in [text] of the tools that [Options.tools] offered. */
    val toolCalls = json.objects("tool_calls", ::ToolCall)

    /** [text] without its tool calls. */
    val content: String = json.getString("content")

    /** The generated ids, without the end token. */
    val tokens = json.list<Int>("tokens")

    /** One for each of [tokens], if [Options.logprobs] asks for them. */
    val logprobs = json.objects("logprobs", ::Logprob)

    val finishReason = json.enum<FinishReason>("finish_reason")

    /** What [Overflow.SLIDE] dropped to make room for this turn. */
    val droppedTokens = json.getInt("dropped_tokens")

    val stats = Stats(json.getJSONObject("stats"))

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
    internal constructor(json: JSONObject) :
        this(json.getInt("token"), json.getString("text"), json.getDouble("logprob"), json.objects("top", ::Logprob))
}

enum class FinishReason { STOP, STOP_STRING, LENGTH, CONTEXT_FULL, CANCELLED }

/** What a reply cost. Prefill ends with the first generated token, and every call after it is decode. */
class Stats internal constructor(json: JSONObject) {
    val promptTokens = json.getInt("prompt_tokens")

    /** The part of the prompt that wasn't cached yet. */
    val prefillTokens = json.getInt("prefill_tokens")
    val prefillCalls = json.getInt("prefill_calls")
    val prefillSeconds = json.getDouble("prefill_seconds")
    val generatedTokens = json.getInt("generated_tokens")
    val decodeCalls = json.getInt("decode_calls")
    val decodeSeconds = json.getDouble("decode_seconds")

    /** Of a draft model. Their time counts as decoding's. */
    val draftCalls = json.getInt("draft_calls")

    /** Of images that the session didn't hold yet, and the time that those took. */
    val encodedTiles = json.getInt("encoded_tiles")
    val imageSeconds = json.getDouble("image_seconds")

    /** False if the seconds are the emulator's, which say nothing about a phone. */
    val timedOnDevice = json.getBoolean("timed_on_device")

    /** All that the reply moved to and from memory: the NPU by the compiler's figures, and the CPU's head rows. */
    val ddrBytes = json.getLong("ddr_bytes")
}
