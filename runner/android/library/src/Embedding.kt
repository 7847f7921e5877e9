package qnn.llama

import kotlinx.coroutines.withContext
import java.io.ByteArrayOutputStream
import java.nio.ByteBuffer
import java.nio.ByteOrder

/**
 * A text's vector.
 *
 * @property tokens Those that the model read.
 * @property cutTokens Those that didn't fit. Split a text that has any, so that all of it counts.
 */
class Embedding internal constructor(val vector: FloatArray, val tokens: Int, val cutTokens: Int)

/** How well the document at [index] answers a query. [cutTokens] of the two didn't fit the model. */
data class Relevance(val index: Int, val score: Float, val cutTokens: Int)

/** Enough to fill the NPU's calls, and few enough that cancelling is soon heard. */
private const val TEXTS_AT_ONCE = 128

internal suspend fun Handle.encode(texts: List<String>, query: String?, promptName: String?): List<Embedding> =
    texts.chunked(TEXTS_AT_ONCE).flatMap { some ->
        val options = jsonOf("prompt_name" to promptName)
        val arguments = jsonOf("model" to id, "texts" to some, "query" to query, "options" to options)
        val output = ByteArrayOutputStream()
        val listener = Listener(onOutput = { output.write(it) }) { null }
        val answer = withContext(Native.threads) { using { Native.call("encode", arguments, listener) } }
        val values = ByteBuffer.wrap(output.toByteArray()).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
        answer.ints("tokens").zip(answer.ints("cut")) { tokens, cut ->
            Embedding(FloatArray(values.capacity() / some.size) { values.get() }, tokens, cut)
        }
    }
