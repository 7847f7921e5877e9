package qnn.llama

import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.CoroutineStart
import kotlinx.coroutines.SupervisorJob
import kotlinx.coroutines.asCoroutineDispatcher
import kotlinx.coroutines.async
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.coroutineScope
import kotlinx.serialization.json.JsonObject
import java.util.concurrent.Executors

/** The runtime in libqnn_llama.so. docs/agent.md lists its requests. */
internal object Native {
    /** The runtime needs 1 MB of stack, and a usual thread has about that for everything. */
    private const val STACK_BYTES = 4L shl 20

    /** Calls block, so they run on these. */
    val threads = Executors
        .newCachedThreadPool { task -> Thread(null, task, "qnn-llama", STACK_BYTES).apply { isDaemon = true } }
        .asCoroutineDispatcher()

    /** For work that no caller waits for. */
    val background = CoroutineScope(SupervisorJob() + threads)

    private val library = lazy {
        try {
            System.loadLibrary("qnn_llama")
        } catch (cause: UnsatisfiedLinkError) {
            val remedy = "It needs an arm64 phone, or on a desktop build-runtime's lib folder as java.library.path."
            val message = "libqnn_llama.so didn't load: ${cause.message}. $remedy"
            throw QnnLlamaException(QnnLlamaException.Kind.UNSUPPORTED, message, cause)
        }
    }

    /** Text crosses as bytes, because JNI's strings are a modified UTF-8 that spells emoji and NUL differently. */
    private external fun exchange(request: ByteArray, listener: Listener): ByteArray

    fun load() = library.value

    /** Blocks. Meanwhile the runtime may use `listener`, on the calling thread. What that throws is thrown here. */
    fun call(name: String, arguments: Any, listener: Listener = Listener { null }): JsonObject {
        load()
        val request = try {
            jsonOf(name to arguments).toString().encodeToByteArray(throwOnInvalidSequence = true)
        } catch (_: CharacterCodingException) {
            refuse("The text holds half of a surrogate pair. Don't cut a string in the middle of an emoji.")
        }
        val answer = parseObject(exchange(request, listener))
        throw QnnLlamaException(answer["error"] as? JsonObject ?: return answer)
    }
}

/** Takes a request's pieces, progress or output, or gives the input that the runtime asks for. */
internal class Listener(
    private val onOutput: (ByteArray) -> Unit = {},
    private val respond: (JsonObject) -> ByteArray?,
) {
    /** Called by the runtime. */
    fun hear(json: ByteArray) = respond(parseObject(json))

    /** Called by the runtime. */
    fun take(output: ByteArray): ByteArray? {
        onOutput(output)
        return null
    }
}

/** What `work` sends, from any thread, reaches `receive` in the caller's coroutine, which never holds up the work. */
internal suspend fun <News, T> relay(receive: suspend (News) -> Unit, work: suspend (send: (News) -> Unit) -> T): T =
    coroutineScope {
        val news = Channel<News>(Channel.UNLIMITED)
        // Undispatched, so that the work takes its place in a queue before any later call can.
        val result = async(start = CoroutineStart.UNDISPATCHED) { work { news.trySend(it) } }
        result.invokeOnCompletion { news.close() }
        for (each in news) receive(each)
        result.await()
    }
