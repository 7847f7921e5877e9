package tests

import android.graphics.Bitmap
import kotlinx.coroutines.flow.toList
import org.json.JSONObject
import qnn.llama.Image
import qnn.llama.Message
import qnn.llama.Options
import qnn.llama.QnnLlamaException.Kind
import qnn.llama.ToolCall
import java.io.File
import java.nio.ByteBuffer
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertTrue

/** Images, adapters, reasoning and tools. */
class AbilitiesTest {
    private val colours = IntArray(70 * 30).also { ByteBuffer.wrap(File("photo.argb").readBytes()).asIntBuffer()[it] }
    private val photo = Bitmap(70, 30, colours)
    private val tools = listOf(JSONObject("""{"type": "function", "function": {"name": "add"}}"""))
    private val calling = Options(tools = tools, choice = listOf("""So {"name":"add","arguments":{"a":1}}"""))

    @Test fun `a bitmap gives Python's reply, and is encoded once`() = test {
        assertTrue(seeing.readsImages && !model.readsImages)
        val session = seeing.session()
        val count = session.countTokens("What?", images = listOf(photo))
        val first = session.chat("What?", SAMPLED, listOf(photo)).also { assertAsPython("photo", it) }
        val second = session.chat("So?", SAMPLED).also { assertAsPython("photo again", it) }
        val edited = session.chat(session.messages().take(1), SAMPLED)
        val resent = session.chat(listOf(Message("user", "What?", listOf(Image(photo)))), SAMPLED)
        assertEquals(listOf(3, 0, 0, 0), listOf(first, second, edited, resent).map { it.stats.encodedTiles })
        assertEquals(first.stats.promptTokens, count)
        assertEquals(first.tokens to first.tokens, edited.tokens to resent.tokens)
    }

    @Test fun `a bitmap in the GPU's memory is read through a copy`() = test {
        val decoded = photo.copy(Bitmap.Config.HARDWARE, false)
        val text = seeing.session().stream("What?", SAMPLED, listOf(decoded)).toList().joinToString("")
        assertEquals(python.getJSONObject("photo").getString("text"), text)
        assertFalse(decoded.isRecycled)
    }

    @Test fun `an image that can't be used is refused`() = test {
        val session = seeing.session()
        val huge = Bitmap(9000, 9000, IntArray(0))
        assertRefused(Kind.USAGE, "only text") { model.session().chat("Hi", images = listOf(photo)) }
        assertRefused(Kind.USAGE, "80 megapixels") { session.chat("Hi", images = listOf(huge)) }
        assertFailsWith<IndexOutOfBoundsException> { session.chat("Hi", images = listOf(Bitmap(70, 31, colours))) }
        photo.recycle()
        assertRefused(Kind.USAGE, "recycled") { session.chat("Hi", images = listOf(photo)) }
        assertAsPython("adapter None", session.chat("Hi", SAMPLED))
    }

    @Test fun `sessions take turns with an adapter and without`() = test {
        assertEquals(listOf("mine"), seeing.adapters)
        assertAsPython("adapter mine", seeing.session(adapter = "mine").chat("Hi", SAMPLED))
        assertAsPython("adapter None", seeing.session().chat("Hi", SAMPLED))
    }

    @Test fun `reasoning comes apart from the answer`() = test {
        val thinks = mapOf("thinks" to true)
        val options = Options(reasoningBudget = 5, choice = listOf("yes", "no"), temperature = 0.9, seed = 1)
        val session = seeing.session(templateArgs = thinks)
        var reasoning = ""
        val reply = session.chat("Hi", options) { reasoning += it.reasoning }
        assertAsPython("reasoned", reply)
        assertEquals(reply.reasoning, reasoning)
        assertEquals(Message("assistant", reply.text, reasoning = reasoning), session.messages().last())
        val streamed = seeing.session().stream("Hi", options.copy(templateArgs = thinks)).toList()
        assertEquals(reply.text, streamed.joinToString(""))
    }

    @Test fun `a tool is called, and its result reaches the model`() = test {
        val session = seeing.session()
        val reply = session.chat("Hi", calling)
        val call = reply.toolCalls.single()
        assertEquals("So" to ToolCall(call.id, "add", """{"a": 1}"""), reply.content to call)
        val messages = session.messages() + Message("tool", "2", toolCallId = call.id)
        assertAsPython("after the tool", session.chat(messages, SAMPLED.copy(tools = tools)))
        assertEquals(messages, session.messages().dropLast(1))
    }

    @Test fun `a chosen tool is called`() = test {
        val reply = seeing.session().chat("Hi", Options(tools = tools, toolChoice = "add"))
        assertEquals(listOf("add" to "{}"), reply.toolCalls.map { it.name to it.arguments })
    }

    @Test fun `an app's own tool loop runs each call`() = test {
        val (session, ran) = seeing.session() to mutableListOf<Int>()
        answerWithTools(session, "Hi", calling) { call -> "2".also { ran += JSONObject(call.arguments).getInt("a") } }
        assertEquals(listOf(1), ran)
        assertEquals(listOf("user", "assistant", "tool", "assistant"), session.messages().map { it.role })
    }
}
