package tests

import kotlinx.coroutines.async
import kotlinx.coroutines.awaitAll
import kotlinx.coroutines.flow.toList
import org.json.JSONObject
import qnn.llama.Engine
import qnn.llama.FinishReason
import qnn.llama.KvUpdater
import qnn.llama.LoadOptions
import qnn.llama.Logprob
import qnn.llama.Message
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.Overflow
import qnn.llama.QnnLlamaException.Kind
import qnn.llama.Reply
import java.io.File
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertTrue

fun assertAsPython(name: String, reply: Reply) {
    val expected = python.getJSONObject(name)
    assertEquals(expected.ids("tokens"), reply.tokens, name)
    assertEquals(expected.getString("text"), reply.text, name)
    assertEquals(expected.getString("reasoning"), reply.reasoning, name)
    assertEquals(expected.getString("finish_reason"), reply.finishReason.name.lowercase(), name)
    assertEquals(expected.getInt("dropped_tokens"), reply.droppedTokens, name)
    // What is prefilled depends on the sessions that came before, as they share system prompts.
    val counts = with(reply.stats) { listOf(promptTokens, generatedTokens, decodeCalls) }
    val names = listOf("prompt_tokens", "generated_tokens", "decode_calls")
    assertEquals(names.map(expected.getJSONObject("stats")::getInt), counts, name)
}

class ChatTest {
    @Test fun `a flow streams the text of Python's session`() = test {
        val session = model.session(system = "Be brief.")
        val pieces = session.stream(ODD_TEXT, SAMPLED).toList()
        assertTrue(pieces.size > 1 && "" !in pieces)
        assertEquals(python.getJSONObject("first").getString("text"), pieces.joinToString(""))
        val reply = session.chat("Again", SAMPLED).also { assertAsPython("second", it) }
        val stats = python.getJSONObject("second").getJSONObject("stats")
        assertEquals(
            stats["prefill_tokens"] to stats["prefill_calls"],
            reply.stats.run {
                prefillTokens to prefillCalls
            },
        )
    }

    @Test fun `every option reaches the runtime`() = test {
        val options = mapOf(
            "greedy" to Options(maxNewTokens = 6),
            "top_k" to SAMPLED.copy(topK = 3),
            "top_p" to SAMPLED.copy(topP = 0.2),
            "min_p" to SAMPLED.copy(minP = 0.5),
            "repetition_penalty" to SAMPLED.copy(repetitionPenalty = 0.1),
            "frequency_penalty" to SAMPLED.copy(frequencyPenalty = -2.0),
            "presence_penalty" to SAMPLED.copy(presencePenalty = -1.9),
            "logit_bias" to SAMPLED.copy(logitBias = mapOf(70 to 5.0)),
            "choice" to SAMPLED.copy(choice = listOf("yes", "no")),
            "regex" to SAMPLED.copy(regex = "[0-9]{4}"),
            "stop" to SAMPLED.copy(stop = listOf(python.getString("stop_string"))),
        )
        for ((name, each) in options) model.session().use { assertAsPython(name, it.chat("Hi", each)) }
        val special = Options(maxNewTokens = 2, logitBias = mapOf(257 to 99.0), skipSpecialTokens = false)
        assertEquals("<|im_start|>".repeat(2), model.session().chat("Hi", special).text)
        val begun = listOf(Message("user", "Hi"), Message("assistant", "Well"))
        assertAsPython("continued", model.session().chat(begun, SAMPLED.copy(continueFinalMessage = true)))
        assertAsPython("complete", model.session().complete("Once", SAMPLED))
    }

    @Test fun `logprobs come with the pieces and the reply`() = test {
        val streamed = mutableListOf<Logprob>()
        val reply = model.session().chat("Hi", SAMPLED.copy(logprobs = 2)) { streamed += it.logprobs }
        assertEquals(reply.logprobs, streamed)
        val expected = python.getJSONObject("logprobs").getJSONArray("logprobs")
        assertEquals(expected.length(), streamed.size)
        streamed.forEachIndexed { index, ours ->
            val theirs = expected.getJSONObject(index)
            assertEquals(theirs.getDouble("logprob"), ours.logprob, 1e-5)
            assertEquals(theirs.getJSONArray("top").getJSONObject(1).getInt("token"), ours.top[1].token)
        }
    }

    @Test fun `the NPU gives Python's reply with either cache policy`() = test {
        for (policy in KvUpdater.entries) {
            Model.load(npuPack, options = LoadOptions(policy, verify = false)).use {
                val reply = it.session("Be brief.").chat(ODD_TEXT, SAMPLED)
                assertAsPython("on the NPU", reply)
                assertEquals(Engine.NPU to Engine.NPU, it.engine to reply.engine)
                assertFalse(reply.stats.timedOnDevice || it.sharedMemory)
            }
        }
    }

    @Test fun `emoji and NUL cross both ways`() = test {
        assertEquals(python.ids("odd_ids"), model.tokenize(ODD_TEXT))
        val session = model.session()
        val pieces = session.stream(ODD_TEXT, Options(choice = listOf("😀\u0000é"))).toList()
        assertEquals(listOf("😀", "\u0000", "é"), pieces)
        assertEquals(listOf(Message("user", ODD_TEXT), Message("assistant", "😀\u0000é")), session.messages())
        assertEquals(ODD_TEXT, session.undo())
    }

    @Test fun `a list of messages replaces the conversation, and reset keeps its system prompt`() = test {
        val session = model.session("Another")
        val messages = listOf(Message("system", "Be brief."), Message("user", ODD_TEXT))
        assertAsPython("first", session.chat(messages, SAMPLED))
        session.reset()
        assertEquals(messages.take(1), session.messages())
    }

    @Test fun `saved sessions cross both ways`() = test {
        val session = model.session()
        session.restore(File("python.session"))
        assertAsPython("restored", session.chat("Again", SAMPLED))
        session.save(File("kotlin 😀.session"))
    }

    @Test fun `calls on one session run in order, and sessions don't disturb each other`() = test {
        val replies = List(2) { model.session("Be brief.") }.flatMap { session ->
            listOf(ODD_TEXT, "Again").map { async { session.chat(it, SAMPLED) } }
        }
        replies.awaitAll().forEachIndexed { index, reply ->
            assertAsPython(listOf("first", "second")[index % 2], reply)
        }
    }

    @Test fun `a full context throws or slides`() = test {
        val turns = listOf("user", "assistant", "user").map { Message(it, "x".repeat(90)) }
        val error = assertRefused(Kind.CONTEXT_OVERFLOW, "context holds") { model.session().chat(turns) }
        assertEquals(model.session().countTokens(turns) to model.contextLength, error.tokens to error.contextLength)
        assertAsPython("slid", model.session(overflow = Overflow.SLIDE).chat(turns, SAMPLED))
    }

    @Test fun `a mistake throws, and leaves the session as it was`() = test {
        val session = model.session("Be brief.")
        val notes = File(newFolder(), "notes").apply { writeText("mine") }
        assertRefused(Kind.USAGE, "top_p") { session.chat("Hi", Options(topP = 2.0)) }
        assertRefused(Kind.USAGE, "max_new_tokens") { session.stream("Hi", Options(maxNewTokens = -1)).toList() }
        assertRefused(Kind.USAGE, "temperature") { session.chat("Hi", Options(temperature = Double.NaN)) }
        assertRefused(Kind.USAGE, "schema") { session.chat("Hi", Options(jsonSchema = JSONObject("{type: 5}"))) }
        assertRefused(Kind.USAGE, "surrogate") { session.chat("😀".take(1)) }
        assertRefused(Kind.USAGE, "no turn") { session.undo() }
        assertRefused(Kind.USAGE, "😀") { session.restore(notes) }
        assertRefused(Kind.USAGE, "notes") { session.save(notes) }
        assertRefused(Kind.USAGE, "no adapter") { model.session(adapter = "../pack") }
        assertRefused(Kind.USAGE, "template_args") { model.session(templateArgs = mapOf("day" to Any())) }
        assertEquals("mine", notes.readText())
        val reply = session.chat(ODD_TEXT, SAMPLED)
        assertAsPython("first", reply)
        assertEquals(FinishReason.LENGTH, reply.finishReason)
    }
}
