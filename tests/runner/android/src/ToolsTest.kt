package tests

import docs.android.assistant
import kotlinx.coroutines.CompletableDeferred
import kotlinx.coroutines.TimeoutCancellationException
import kotlinx.coroutines.async
import kotlinx.coroutines.awaitCancellation
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.flow.toList
import kotlinx.coroutines.withTimeout
import kotlinx.serialization.Serializable
import org.json.JSONObject
import qnn.llama.Bounds
import qnn.llama.FinishReason
import qnn.llama.Message
import qnn.llama.Options
import qnn.llama.Piece
import qnn.llama.QnnLlamaException.Kind
import qnn.llama.Reply
import qnn.llama.Session
import qnn.llama.ToolResult
import qnn.llama.tool
import java.io.IOException
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

/** Tools that the session runs. The model is random, so a choice or toolChoice makes it call them. */
class ToolsTest {
    @Serializable class Term(@Bounds(min = 1, max = 9) val a: Int) {
        init {
            require(a != 7) { "Not seven" }
        }
    }

    private fun call(a: Int) = """{"name":"add","arguments":{"a":$a}}"""

    private fun saying(text: String, rounds: Int = 1) = Options(choice = listOf(text), maxToolRounds = rounds)

    private suspend fun adding(run: suspend (Term) -> String = { "${it.a + 1}" }) =
        seeing.session(tools = listOf(tool("add", "Adds one.", run)))

    @Test fun `the session runs a call and goes on, as Python's loop does`() = test {
        val session = adding()
        assertEquals(python.getInt("tokens with tools"), session.countTokens("Hi"))
        val events = session.events("Hi", SAMPLED.copy(maxNewTokens = 70, toolChoice = "add")).toList()
        val reply = events.last() as Reply
        assertAsPython("looped", reply)
        assertEquals(listOf(events.first()), reply.toolResults)
        assertEquals(python.getString("tool's result"), reply.toolResults.single().output)
        assertEquals(reply.text, events.filterIsInstance<Piece>().joinToString("") { it.text })
        assertEquals(listOf("user", "assistant", "tool", "assistant"), session.messages().map { it.role })
    }

    @Test fun `calls are kept out of the stream, and after the last round the model must answer`() = test {
        val said = "So ${call(1)}"
        val events = adding().events("Hi", saying(said, rounds = 2)).toList()
        val shown = events.dropLast(1).joinToString("") {
            if (it is ToolResult) "<${it.output}>" else (it as Piece).text
        }
        assertEquals("So <2>So <2>$said", shown)
        assertEquals(emptyList(), (events.last() as Reply).toolCalls)
        for (text in listOf("fun", "functools are fun", "if a < b {}")) {
            assertEquals(text, adding().stream("Hi", saying(text)).toList().joinToString(""))
        }
    }

    @Test fun `a typed reply may follow a call`() = test {
        val options = SAMPLED.copy(maxNewTokens = 70, toolChoice = "required", maxToolRounds = 1)
        val (value, reply) = adding().chatAs<Boolean>("Hi", options)
        assertTrue(reply.toolResults.isNotEmpty() && reply.text == "$value")
    }

    @Test fun `arguments that the class refuses go back to the model`() = test {
        val reply = adding { error("It mustn't run") }.chat("Hi", saying(call(7)))
        assertContains(reply.toolResults.single().output, "Not seven")
    }

    @Test fun `what a tool throws is thrown, and the conversation is as it was`() = test {
        lateinit var session: Session
        session = adding {
            when (it.a) {
                1 -> throw IOException("No signal")
                2 -> withTimeout(0) { "late" }
                else -> session.chat("Hi").text
            }
        }
        session.chat("Before", saying("Yes"))
        val before = session.messages()
        assertFailsWith<IOException> { session.chat("Hi", saying(call(1))) }
        assertFailsWith<TimeoutCancellationException> { session.chat("Hi", saying(call(2))) }
        assertRefused(Kind.USAGE, "waiting for it") { session.chat("Hi", saying(call(3))) }
        assertEquals(before, session.messages())
    }

    @Test fun `a cancel ends a running tool, and leaves no call without a result`() = test {
        for (cancelsCoroutine in listOf(false, true)) {
            val started = CompletableDeferred<Unit>()
            val session = adding {
                started.complete(Unit)
                awaitCancellation()
            }
            val reply = async { session.chat("Hi", saying("So ${call(1)}")) }
            started.await()
            if (cancelsCoroutine) reply.cancelAndJoin() else session.cancel()
            if (!cancelsCoroutine) assertEquals(FinishReason.CANCELLED, reply.await().finishReason)
            assertEquals(listOf(Message("user", "Hi"), Message("assistant", "So")), session.messages())
        }
    }

    @Test fun `the docs' tools get their arguments`() = test {
        val timers = mutableListOf<Int>()
        val said = """{"name":"start_timer","arguments":{"minutes":5}}"""
        assistant(seeing) { timers += it }.chat("Hi", saying(said))
        assertEquals(listOf(5), timers)
    }

    @Test fun `mistakes are refused`() = test {
        val nothing = tool<Unit>("a", "") { "" }
        assertRefused(Kind.USAGE, "same name") { seeing.session(tools = listOf(nothing, nothing)) }
        assertRefused(Kind.USAGE, "named") { tool<Unit>("a b", "") { "" } }
        assertRefused(Kind.USAGE, "properties of a class") { tool<Int>("a", "") { "" } }
        assertRefused(Kind.USAGE, "Options.tools") { adding().chat("Hi", Options(tools = listOf(JSONObject()))) }
        assertRefused(Kind.USAGE, "maxToolRounds") { adding().chat("Hi", Options(maxToolRounds = -1)) }
    }
}
