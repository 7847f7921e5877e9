package tests

import android.content.ComponentCallbacks2
import docs.android.saveEncrypted
import kotlinx.coroutines.async
import kotlinx.coroutines.delay
import kotlinx.coroutines.flow.toList
import qnn.llama.Engine
import qnn.llama.LoadOptions
import qnn.llama.Message
import qnn.llama.Model
import qnn.llama.Overflow
import qnn.llama.Piece
import qnn.llama.Priority
import qnn.llama.Progress
import qnn.llama.QnnLlamaException.Kind
import qnn.llama.Reply
import java.io.ByteArrayOutputStream
import java.io.File
import java.io.IOException
import java.io.InputStream
import java.io.OutputStream
import javax.crypto.Cipher
import javax.crypto.CipherInputStream
import javax.crypto.KeyGenerator
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertTrue

/** Counting, saving, priorities and memory. */
class SessionsTest {
    private suspend fun begun(own: Model = model) = own.session("Be brief.").apply { chat(ODD_TEXT, SAMPLED) }

    @Test fun `events end with the whole reply, which names its engine`() = test {
        val events = model.session("Be brief.").events(ODD_TEXT, SAMPLED).toList()
        val reply = events.last() as Reply
        assertAsPython("first", reply)
        assertEquals(reply.text, events.dropLast(1).joinToString("") { (it as Piece).text })
        assertEquals(Engine.CPU to Engine.CPU, model.engine to reply.engine)
    }

    @Test fun `a load reports its stages, and takes a count of threads`() = test {
        val reports = mutableListOf<Progress>()
        Model.load(pack, options = LoadOptions(threads = 1)) { reports += it }.use {
            assertAsPython("second", begun(it).chat("Again", SAMPLED))
        }
        val ends = reports.associate { it.stage to it.fraction }
        assertEquals(listOf(Progress.Stage.CHECKING to 1f, Progress.Stage.LOADING to 1f), ends.toList())
        assertRefused(Kind.USAGE, "threads") { Model.load(pack, options = LoadOptions(threads = 0)) }
    }

    @Test fun `countTokens is Python's count, and changes nothing`() = test {
        val session = begun()
        assertEquals(python.getInt("tokens of the second"), session.countTokens("Again"))
        assertEquals(
            python.getInt("tokens of the second"),
            session.countTokens(session.messages() + Message("user", "Again")),
        )
        assertAsPython("second", session.chat("Again", SAMPLED))
    }

    @Test fun `sessions with one system prompt prefill it once`() = test {
        val system = "Nobody else has this system prompt."
        val (first, second) = List(2) { model.session(system).chat("Hi", SAMPLED) }
        assertEquals(first.tokens, second.tokens)
        assertTrue(second.stats.prefillTokens <= first.stats.prefillTokens - system.length)
    }

    @Test fun `a stream gets a file's bytes, and comes back through a cipher with no prefill`() = test {
        val (session, file) = begun() to File(newFolder(), "saved")
        session.save(file)
        val bytes = ByteArrayOutputStream().also { session.save(it) }.toByteArray()
        assertEquals(file.readBytes().sorted(), bytes.sorted()) // the header's keys come in any order
        val key = KeyGenerator.getInstance("AES").generateKey()
        val cipher = Cipher.getInstance("AES/GCM/NoPadding").apply { init(Cipher.ENCRYPT_MODE, key) }
        saveEncrypted(session, file, cipher)
        val reverse = Cipher.getInstance(cipher.algorithm).apply { init(Cipher.DECRYPT_MODE, key, cipher.parameters) }
        val restored = model.session().apply { restore(CipherInputStream(file.inputStream(), reverse)) }
        val reply = restored.chat("Again", SAMPLED).also { assertAsPython("restored", it) }
        assertEquals(
            python.getJSONObject("restored").getJSONObject("stats")["prefill_tokens"],
            reply.stats.prefillTokens,
        )
    }

    @Test fun `a stream that fails or holds no session leaves the session as it was`() = test {
        val session = begun()
        val full = object : OutputStream() {
            override fun write(byte: Int) = throw IOException()
        }
        val broken = object : InputStream() {
            override fun read() = throw IOException()
        }
        assertFailsWith<IOException> { session.save(full) }
        assertFailsWith<IOException> { session.restore(broken) }
        assertRefused(Kind.USAGE, "The stream") { session.restore("no session".byteInputStream()) }
        assertAsPython("second", session.chat("Again", SAMPLED))
    }

    @Test fun `after an update of the model a saved conversation comes back, with a prefill`() = test {
        val saved = ByteArrayOutputStream().also { begun().save(it) }.toByteArray()
        Model.load(File("releases/update"), options = ON_CPU).use { updated ->
            val reply = updated.session().apply { restore(saved.inputStream()) }.chat("Again", SAMPLED)
            assertEquals(python.getJSONObject("second").ids("tokens"), reply.tokens)
            assertEquals(reply.stats.promptTokens, reply.stats.prefillTokens)
        }
    }

    @Test fun `a trim costs a prefill and changes no reply`() = test {
        Model.load(pack).use { own ->
            for (weights in listOf(false, true)) {
                val session = begun(own)
                own.trim(weights)
                val reply = session.chat("Again", SAMPLED)
                assertEquals(python.getJSONObject("second").ids("tokens"), reply.tokens)
                assertEquals(reply.stats.promptTokens, reply.stats.prefillTokens)
            }
            val session = own.session().apply { complete("x".repeat(40), SAMPLED) }
            // It returns at once, and passes over a session that is in a call by then.
            waitUntil {
                own.onTrimMemory(ComponentCallbacks2.TRIM_MEMORY_BACKGROUND)
                delay(5)
                session.complete("x".repeat(40), SAMPLED).stats.run { prefillTokens == promptTokens }
            }
        }
    }

    @Test fun `a background reply waits for a foreground one`() = test {
        val (front, back) = model.session(overflow = Overflow.SLIDE) to model.session(priority = Priority.BACKGROUND)
        var pieces = 0
        val endless = async { front.complete("Once", ENDLESS) { pieces++ } }
        waitUntil { pieces > 0 }
        val waiting = async { back.complete("Once", SAMPLED) }
        val enough = pieces + 200
        waitUntil { pieces > enough }
        assertFalse(waiting.isCompleted)
        front.cancel()
        endless.await()
        assertAsPython("complete", waiting.await())
    }
}
