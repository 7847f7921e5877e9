package qnn.llama

import kotlinx.serialization.json.JsonObject

data class Message(
    /** "system", "user", "assistant" or "tool". */
    val role: String,
    val content: String,
    /** They come before the text. */
    val images: List<Image> = emptyList(),
    val reasoning: String? = null,
    val toolCalls: List<ToolCall> = emptyList(),
    /** In a tool's message: the [ToolCall.id] that it answers, and the tool's name, which some templates need. */
    val toolCallId: String? = null,
    val name: String? = null,
) {
    internal constructor(json: JsonObject) : this(
        json.string("role"),
        json.stringOrNull("content") ?: json.parts("text").joinToString("\n"),
        json.parts("id").map(::Image),
        json.stringOrNull("reasoning_content"),
        json.objects("tool_calls").map(::ToolCall),
        json.stringOrNull("tool_call_id"),
        json.stringOrNull("name"),
    )

    internal fun toJson(session: Long): JsonObject {
        val shown = images.map { jsonOf("type" to "image", "id" to it.idIn(session)) }
        return jsonOf(
            "role" to role,
            "content" to shown + jsonOf("type" to "text", "text" to content),
            "reasoning_content" to reasoning,
            "tool_calls" to toolCalls.map(ToolCall::toJson),
            "tool_call_id" to toolCallId,
            "name" to name,
        )
    }
}

/** This field of each part of a message's content that has it. */
private fun JsonObject.parts(field: String) = objects("content").mapNotNull { it.stringOrNull(field) }

data class ToolCall(
    val id: String,
    val name: String,
    /** A JSON object. */
    val arguments: String,
) {
    internal constructor(json: JsonObject) :
        this(json.stringOrNull("id").orEmpty(), json["function"] as? JsonObject ?: json)

    // A reply has the arguments as text, and a message as an object.
    private constructor(id: String, function: JsonObject) :
        this(id, function.string("name"), function.stringOrNull("arguments") ?: "${function["arguments"]}")

    internal fun toJson() =
        jsonOf("id" to id, "type" to "function", "function" to jsonOf("name" to name, "arguments" to arguments))
}
