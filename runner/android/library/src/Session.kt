package qnn.llama

import android.graphics.Bitmap
import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.CoroutineStart
import kotlinx.coroutines.async
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.coroutineScope
import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.flow
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import org.json.JSONObject
import java.io.File

/**
 * A conversation and its KV cache. Any thread may use it, the main one too. Calls run one at a time, in order.
 *
 * Cancelling a coroutine ends its reply after the NPU's running call. What the model had written stays in the
 * conversation, and [undo] takes that turn back.
 */
class Session internal constructor(private val handle: Handle) : AutoCloseable {
    private val turn = Mutex()

    /**
     * Answers the user's next message.
     *
     * @param images Upright, for a model that [reads images][Model.readsImages]. A later turn needn't give them again.
     * @param onPiece Runs in the caller's coroutine, and never holds up the NPU.
     */
    suspend fun chat(
        message: String,
        options: Options = Options(),
        images: List<Bitmap> = emptyList(),
        onPiece: suspend (Piece) -> Unit = {},
    ) = generate(onPiece) { request("message" to message, options, images.map { Image(it).idIn(handle.id) }) }

    /**
     * The same for a whole conversation, which replaces the session's. What the cache holds of it isn't computed
     * again, so this is how to edit a turn, retry one, or give a tool's result.
     */
    suspend fun chat(messages: List<Message>, options: Options = Options(), onPiece: suspend (Piece) -> Unit = {}) =
        generate(onPiece) { request("messages" to messages.map { it.toJson(handle.id) }, options) }

    /** Continues text with no chat template. The conversation's messages aren't used or changed. */
    suspend fun complete(text: String, options: Options = Options(), onPiece: suspend (Piece) -> Unit = {}) =
        generate(onPiece) { request("text" to text, options) }

    /** The text of [chat]'s answer as it comes. Each collection of the flow sends the message anew. */
    fun stream(message: String, options: Options = Options(), images: List<Bitmap> = emptyList()) =
        textOf { chat(message, options, images, it) }

    fun stream(messages: List<Message>, options: Options = Options()) = textOf { chat(messages, options, it) }

    /** Ends the running reply, if there is one. Its call returns as usual, with [FinishReason.CANCELLED]. */
    fun cancel() {
        handle.signal("cancel")
    }

    suspend fun messages() = inTurn("state", handle.id).objects("messages", ::Message)

    /** Takes back the user's last message and all after it, and returns that message. */
    suspend fun undo(): String = inTurn("undo", handle.id).getString("message")

    /** Forgets everything but the system prompt. */
    suspend fun reset() {
        inTurn("reset", handle.id)
    }

    /** Writes the conversation and its cache, atomically. It replaces no file but a saved session. */
    suspend fun save(file: File) {
        inTurn("save", jsonOf("session" to handle.id, "path" to file))
    }

    /** Becomes a session that was saved with the same model and adapter, here or by Python, with no prefill. */
    suspend fun restore(file: File) {
        inTurn("restore", jsonOf("session" to handle.id, "path" to file))
    }

    /**
     * Cancels a running reply, and doesn't wait for it: the cache is freed when it ends. Later calls throw, but
     * for [cancel] and [close], which do nothing.
     */
    override fun close() {
        handle.close()
    }

    private suspend fun inTurn(name: String, arguments: Any): JSONObject {
        handle.checkOpen()
        return turn.withLock { handle.await(name, arguments) }
    }

    private fun textOf(reply: suspend (suspend (Piece) -> Unit) -> Reply): Flow<String> = flow {
        reply { piece -> if (piece.text.isNotEmpty()) emit(piece.text) }
    }

    private fun request(prompt: Pair<String, Any>, options: Options, images: List<String> = emptyList()) =
        jsonOf("session" to handle.id, "prompt" to jsonOf(prompt), "options" to options.toJson(images))

    /** `request` hands its images to the runtime, so it runs in the reply's turn, and off the caller's thread. */
    private suspend fun generate(onPiece: suspend (Piece) -> Unit, request: () -> JSONObject): Reply {
        handle.checkOpen()
        val pieces = Channel<Piece>(Channel.UNLIMITED)
        val listener = Listener { piece ->
            pieces.trySend(Piece(piece))
            null
        }
        val call = { handle.using { Reply(Native.call("generate", request(), listener)) } }
        return coroutineScope {
            // Undispatched, so that the reply takes its place in the queue before any later call can.
            val reply = async(start = CoroutineStart.UNDISPATCHED) { turn.withLock { cancellable(call) } }
            reply.invokeOnCompletion { pieces.close() }
            for (piece in pieces) onPiece(piece)
            reply.await()
        }
    }

    /** Returns only when the runtime has, even if it is cancelled, so the next call finds the session free. */
    private suspend fun cancellable(call: () -> Reply): Reply {
        handle.signal("begin")
        return withContext(Native.threads) {
            val reply = async { call() }
            try {
                reply.await()
            } catch (cancelled: CancellationException) {
                this@Session.cancel()
                throw cancelled
            }
        }
    }
}
