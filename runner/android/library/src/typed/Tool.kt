package qnn.llama

import kotlinx.serialization.DeserializationStrategy
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.serializer

/** A function of the app that a [Session] runs when the model calls it. [tool] makes one. */
class Tool internal constructor(
    val name: String,
    val description: String,
    parameters: JsonObject,
    private val run: suspend (arguments: String) -> String,
) {
    internal val json = jsonOf(
        "type" to "function",
        "function" to jsonOf("name" to name, "description" to description, "parameters" to parameters),
    )

    internal suspend operator fun invoke(call: ToolCall) = run(call.arguments)
}

/**
 * A tool whose arguments are a `@Serializable` class, or `Unit` for none.
 *
 * @param run Runs in the context of the coroutine that asked for the reply, and returns what the model reads. If it
 * throws, so does that call, and the conversation is as it was before the message.
 */
inline fun <reified A> tool(name: String, description: String, noinline run: suspend (A) -> String) =
    tool(name, description, serializer<A>(), run)

fun <A> tool(name: String, description: String, type: DeserializationStrategy<A>, run: suspend (A) -> String): Tool {
    if (!Regex("[A-Za-z0-9_.-]{1,64}").matches(name)) {
        refuse("A tool can't be named \"$name\". Use 1 to 64 letters, digits, underscores, dots and dashes.")
    }
    val parameters = Schema.forReading(type.descriptor)
    if ("properties" !in parameters) {
        refuse("The arguments of $name are a ${type.descriptor.serialName}. Make them the properties of a class.")
    }
    return Tool(name, description, parameters) { text ->
        val arguments = try {
            Json.decodeFromString(type, text)
        } catch (refusal: IllegalArgumentException) {
            // The class may have rules that no schema shows, and the model can try again.
            return@Tool "Error: the arguments were refused: ${refusal.message?.lines()?.first()}"
        }
        run(arguments)
    }
}

/** A call of one of the session's tools, and what it returned. */
data class ToolResult(val call: ToolCall, val output: String) : ChatEvent {
    internal val message get() = Message("tool", output, toolCallId = call.id, name = call.name)
}
