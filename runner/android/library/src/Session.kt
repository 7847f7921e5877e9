package qnn.llama

import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.flow
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.serialization.DeserializationStrategy
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.serializer
import java.io.File
import java.io.InputStream
import java.io.OutputStream

/**
 * A conversation and its KV cache. Any thread may use it, the main one too. Calls run one at a time, in order.
 *
 * Cancelling a coroutine ends its reply after the engine's running call. What the model had written stays in the
 * conversation, and [undo] takes that turn back.
 */
class Session internal constructor(private val handle: Handle, private val tools: Map<String, Tool>) : AutoCloseable {
    private val queue = Mutex()

    @Volatile private var running: Turn? = null

    /**
     * Answers the user's next message, after running those of the session's tools that the model calls.
     *
     * @param images Upright, for a model that [reads images][Model.readsImages]. A later turn needn't give them again.
     * @param onPiece Runs in the caller's coroutine, and never holds up the engine.
     */
    suspend fun chat(
        message: String,
        options: Options = Options(),
        images: List<PlatformImage> = emptyList(),
        onPiece: suspend (Piece) -> Unit = {},
    ) = answer(Prompt.Next(message, images), options, pieces(onPiece))

    /**
     * The same for a whole conversation, which replaces the session's. What the cache holds of it isn't computed
     * again, so this is how to edit a turn or retry one.
     */
    suspend fun chat(messages: List<Message>, options: Options = Options(), onPiece: suspend (Piece) -> Unit = {}) =
        answer(Prompt.Whole(messages), options, pieces(onPiece))

    /**
     * Answers with a value of a `@Serializable` class. A grammar holds the model to the class's JSON schema.
     *
     * @param showSchema Adds the schema to the message, with each [Description]. Otherwise the model doesn't see it.
     */
    suspend inline fun <reified T> chatAs(
        message: String,
        options: Options = Options(),
        images: List<PlatformImage> = emptyList(),
        showSchema: Boolean = true,
    ): TypedReply<T> = chatAs(serializer<T>(), message, options, images, showSchema)

    suspend fun <T> chatAs(
        type: DeserializationStrategy<T>,
        message: String,
        options: Options = Options(),
        images: List<PlatformImage> = emptyList(),
        showSchema: Boolean = true,
    ): TypedReply<T> {
        if (listOfNotNull(options.jsonSchema, options.choice, options.regex).isNotEmpty()) {
            refuse("The class is the reply's constraint. Leave out jsonSchema, choice and regex.")
        }
        val hint = "\n\nAnswer in JSON that fits this schema: ${Schema.forReading(type.descriptor)}"
        val prompt = Prompt.Next(if (showSchema) message + hint else message, images)
        return inTurn(options, Schema.forGrammar(type.descriptor), {}) { turn ->
            turn.allOrNothing { turn.answer(prompt).let { TypedReply(decode(type, it), it) } }
        }
    }

    /** Continues text with no chat template. The conversation's messages and tools aren't used or changed. */
    suspend fun complete(text: String, options: Options = Options(), onPiece: suspend (Piece) -> Unit = {}) =
        answer(Prompt.Plain(text), options, pieces(onPiece))

    /** The text of [chat]'s answer as it comes. Each collection of the flow sends the message anew. */
    fun stream(message: String, options: Options = Options(), images: List<PlatformImage> = emptyList()) =
        textOf(events(message, options, images))

    fun stream(messages: List<Message>, options: Options = Options()) = textOf(events(messages, options))

    /** Like [stream], with each [Piece] and [ToolResult] as it comes, and last the whole [Reply]. */
    fun events(message: String, options: Options = Options(), images: List<PlatformImage> = emptyList()) =
        eventsOf(Prompt.Next(message, images), options)

    fun events(messages: List<Message>, options: Options = Options()) = eventsOf(Prompt.Whole(messages), options)

    /** Of the prompt that [chat] would read, with the conversation and the tools, before any sliding. */
    suspend fun countTokens(message: String, options: Options = Options(), images: List<PlatformImage> = emptyList()) =
        inTurn(options, null, {}) { it.countTokens(Prompt.Next(message, images)) }

    suspend fun countTokens(messages: List<Message>, options: Options = Options()) =
        inTurn(options, null, {}) { it.countTokens(Prompt.Whole(messages)) }

    /** Ends the running reply or tool, if there is one. The call returns as usual, with [FinishReason.CANCELLED]. */
    fun cancel() {
        running?.cancel()
    }

    suspend fun messages() = call("state", handle.id).objects("messages").map(::Message)

    /** Takes back the user's last message and all after it, and returns that message. */
    suspend fun undo() = call("undo", handle.id).string("message")

    /** Forgets everything but the system prompt. */
    suspend fun reset() {
        call("reset", handle.id)
    }

    /** Writes the conversation and its cache, atomically. It replaces no file but a saved session. */
    suspend fun save(file: File) {
        call("save", jsonOf("session" to handle.id, "path" to file))
    }

    /** Writes the same bytes to a stream, and to no file. It leaves the stream open, and throws what that throws. */
    suspend fun save(output: OutputStream) {
        call("download", handle.id, Listener(output::write) { null })
    }

    /** Becomes a session that was saved here or by Python. That takes no prefill, unless the model was updated. */
    suspend fun restore(file: File) {
        call("restore", jsonOf("session" to handle.id, "path" to file))
    }

    /** The same from a stream, which it reads to its end and leaves open. */
    suspend fun restore(input: InputStream) {
        val buffer = ByteArray(1 shl 16)
        val reader = Listener {
            // To the runtime an empty part is the end, and some ciphers' streams give one while they fill a block.
            val count = generateSequence { input.read(buffer) }.first { it != 0 }
            if (count > 0) buffer.copyOf(count) else null
        }
        call("upload", jsonOf("session" to handle.id, "name" to "The stream"), reader)
    }

    /**
     * Cancels a running reply, and doesn't wait for it: the cache is freed when it ends. Later calls throw, but
     * for [cancel] and [close], which do nothing.
     */
    override fun close() {
        cancel()
        handle.close()
    }

    private suspend fun <T> queued(work: suspend () -> T): T {
        handle.checkOpen()
        Turn.refuseInsideTool(handle)
        return queue.withLock { work() }
    }

    private suspend fun call(name: String, arguments: Any, listener: Listener = Listener { null }) =
        queued { handle.await(name, arguments, listener) }

    private suspend fun <T> inTurn(
        options: Options,
        schema: JsonObject?,
        onEvent: suspend (ChatEvent) -> Unit,
        work: suspend (Turn) -> T,
    ): T = relay(onEvent) { send ->
        queued {
            try {
                work(Turn(handle, tools, options, schema, send).also { running = it })
            } finally {
                running = null
            }
        }
    }

    private suspend fun answer(prompt: Prompt, options: Options, onEvent: suspend (ChatEvent) -> Unit): Reply =
        inTurn(options, null, onEvent) { it.answer(prompt) }

    private fun pieces(onPiece: suspend (Piece) -> Unit): suspend (ChatEvent) -> Unit = { if (it is Piece) onPiece(it) }

    private fun eventsOf(prompt: Prompt, options: Options): Flow<ChatEvent> =
        flow { emit(answer(prompt, options) { emit(it) }) }

    private fun textOf(events: Flow<ChatEvent>): Flow<String> =
        flow { events.collect { if (it is Piece && it.text.isNotEmpty()) emit(it.text) } }

    private fun <T> decode(type: DeserializationStrategy<T>, reply: Reply): T {
        val (problem, cause) = when (reply.finishReason) {
            FinishReason.STOP -> try {
                return Json.decodeFromString(type, reply.text)
            } catch (cause: IllegalArgumentException) {
                "${cause.message?.lines()?.first()}. Give the class's rules to the model as @Bounds" to cause
            }

            FinishReason.CANCELLED -> "it was cancelled" to null

            else -> "it was cut off. Limit its texts and lists with @Bounds, or allow more tokens" to null
        }
        val message = "The reply is no ${type.descriptor.serialName}: $problem."
        throw QnnLlamaException(QnnLlamaException.Kind.DECODING, message, cause, reply = reply)
    }
}
