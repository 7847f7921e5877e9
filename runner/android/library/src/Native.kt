package qnn.llama

import kotlinx.coroutines.asCoroutineDispatcher
import kotlinx.coroutines.withContext
import org.json.JSONObject
import java.util.concurrent.Executors

/** The runtime in libqnn_llama.so. docs/agent.md lists its requests. */
internal object Native {
    /** The runtime needs 1 MB of stack, and a usual thread has about that for everything. */
    private const val STACK_BYTES = 4L shl 20

    /** Calls block, so they run on these. */
    val threads = Executors
        .newCachedThreadPool { task -> Thread(null, task, "qnn-llama", STACK_BYTES).apply { isDaemon = true } }
        .asCoroutineDispatcher()

    private val library = lazy {
        try {
            System.loadLibrary("qnn_llama")
        } catch (cause: UnsatisfiedLinkError) {
            val remedy = "It needs an arm64 phone, or on a desktop build-runtime's lib folder as java.library.path."
            val message = "libqnn_llama.so didn't load: ${cause.message}. $remedy"
            throw QnnLlamaException(QnnLlamaException.Kind.ENGINE, message, cause)
        }
    }

    /** Text crosses as bytes, because JNI's strings are a modified UTF-8 that spells emoji and NUL differently. */
    private external fun exchange(request: ByteArray, listener: Listener): ByteArray

    /** Blocks. Meanwhile the runtime may use `listener`, on the calling thread. */
    fun call(name: String, arguments: Any, listener: Listener = Listener { null }): JSONObject {
        library.value
        val request = try {
            jsonOf(name to arguments).toString().encodeToByteArray(throwOnInvalidSequence = true)
        } catch (_: CharacterCodingException) {
            refuse("The text holds half of a surrogate pair. Don't cut a string in the middle of an emoji.")
        }
        val answer = JSONObject(exchange(request, listener).decodeToString())
        val error = answer.optJSONObject("error") ?: return answer
        throw QnnLlamaException(error.enum("kind"), error.getString("message"))
    }

    suspend fun await(name: String, arguments: Any) = withContext(threads) { call(name, arguments) }
}

/** Takes the pieces of a reply, or gives the rows of an image that the runtime asks for. */
internal class Listener(private val respond: (JSONObject) -> ByteArray?) {
    /** Called by the runtime. */
    fun hear(json: ByteArray) = respond(JSONObject(json.decodeToString()))
}
