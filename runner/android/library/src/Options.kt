package qnn.llama

import org.json.JSONObject

/** What is asked of a reply, as in Python's `chat`. Null takes the model's own setting, or else the default. */
data class Options(
    val maxNewTokens: Int? = null,
    /** 0 always takes the likeliest token. */
    val temperature: Double? = null,
    val topK: Int? = null,
    val topP: Double? = null,
    val minP: Double? = null,
    val repetitionPenalty: Double? = null,
    val frequencyPenalty: Double? = null,
    val presencePenalty: Double? = null,
    /** What to add to the logits of these token ids. */
    val logitBias: Map<Int, Double> = emptyMap(),
    val seed: Long? = null,
    /** The reply ends before the first of these. */
    val stop: List<String> = emptyList(),
    /** A schema that the reply must follow. */
    val jsonSchema: JSONObject? = null,
    /** The only replies that are allowed. */
    val choice: List<String>? = null,
    /** A regular expression that the whole reply must match, in the syntax of Rust's regex crate. */
    val regex: String? = null,
    /** Gives each token's log probability, with this many of the likeliest tokens in its place. */
    val logprobs: Int? = null,
    /** Closes a reasoning model's reasoning after this many tokens. */
    val reasoningBudget: Int? = null,
    /** False keeps special tokens in the text, such as a fine-tune's own tags. */
    val skipSpecialTokens: Boolean = true,
    /** Variables for the chat template, in place of the session's of the same names. */
    val templateArgs: Map<String, Any?> = emptyMap(),
    /** Goes on with the last of the messages, which must be the assistant's. */
    val continueFinalMessage: Boolean = false,
    /** Tools in OpenAI's form, whose calls the app runs itself. A call's arguments always fit its tool's schema. */
    val tools: List<JSONObject> = emptyList(),
    /** False verifies no drafts, which takes more calls. On an NPU the text is the same. */
    val speculate: Boolean = true,
    /** "auto", "none", "required", or the name of the tool that the reply must call. */
    val toolChoice: String? = null,
    /** How often the session runs its own tools for one reply. After that the model must answer without them. */
    val maxToolRounds: Int = 8,
) {
    internal fun toJson() = jsonOf(
        "max_new_tokens" to maxNewTokens,
        "temperature" to temperature,
        "top_k" to topK,
        "top_p" to topP,
        "min_p" to minP,
        "repetition_penalty" to repetitionPenalty,
        "frequency_penalty" to frequencyPenalty,
        "presence_penalty" to presencePenalty,
        "logit_bias" to logitBias,
        "seed" to seed,
        "stop" to stop,
        "json_schema" to jsonSchema,
        "choice" to choice,
        "regex" to regex,
        "logprobs" to logprobs,
        "reasoning_budget" to reasoningBudget,
        "skip_special_tokens" to skipSpecialTokens,
        "template_args" to templateArgs,
        "continue_final_message" to continueFinalMessage,
        "tools" to tools,
        "tool_choice" to toolChoice,
        "speculate" to speculate,
    )
}

data class LoadOptions(
    val kvUpdater: KvUpdater = KvUpdater.SMART_MASK,
    /** A chip's part number, such as SM8650, for a device that doesn't name its own. "cpu" takes the CPU. */
    val soc: String? = null,
    /** False skips the checksums, which read every file once. Sizes are checked either way. */
    val verify: Boolean = true,
    /** The NPU's mode while a reply runs. It is lowered a second after the last call. */
    val power: Power = Power.BURST,
    /** Passed as they are to ONNX Runtime's QNN plugin. */
    val providerOptions: Map<String, String> = emptyMap(),
    /** False refuses a device on which none of the pack's NPUs fits, in place of running on its CPU. */
    val allowCpu: Boolean = true,
    /** For the CPU. By default about as many as it has fast cores. */
    val threads: Int? = null,
) {
    internal fun toJson() = jsonOf(
        "kv_updater" to kvUpdater,
        "verify" to verify,
        "power" to power,
        "provider_options" to providerOptions,
        "allow_cpu" to allowCpu,
        "threads" to threads,
    )
}

/** QNN's performance modes. */
enum class Power {
    BURST,
    SUSTAINED_HIGH_PERFORMANCE,
    HIGH_PERFORMANCE,
    BALANCED,
    LOW_BALANCED,
    HIGH_POWER_SAVER,
    POWER_SAVER,
    LOW_POWER_SAVER,
    EXTREME_POWER_SAVER,
}

/** How new entries reach the KV cache. Only [SMART_MASK] shares the cache's memory with the NPU. */
enum class KvUpdater { SMART_MASK, SHIFT_POINTER }

/** What a session does when its context is full: throw, or drop the oldest turns. */
enum class Overflow { ERROR, SLIDE }

/** A [BACKGROUND] session's reply pauses while a [FOREGROUND] one of the same model is under way. */
enum class Priority { FOREGROUND, BACKGROUND }
