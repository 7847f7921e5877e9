package tests

import kotlinx.coroutines.CoroutineStart
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.async
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.delay
import kotlinx.coroutines.flow.first
import kotlinx.coroutines.joinAll
import kotlinx.coroutines.launch
import qnn.llama.FinishReason
import qnn.llama.Model
import qnn.llama.Overflow
import qnn.llama.Progress
import qnn.llama.QnnLlamaException
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import java.lang.management.ManagementFactory
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertTrue

/** Cancelling and closing. */
class LifeTest {
    @Test fun `cancel ends a reply, which returns what it had said`() = test {
        val session = model.session(overflow = Overflow.SLIDE)
        session.cancel()
        var shown = ""
        val reply = session.complete("Once", ENDLESS) { piece ->
            shown += piece.text
            if (shown.length > 3) session.cancel()
        }
        assertEquals(FinishReason.CANCELLED, reply.finishReason)
        assertTrue(shown.length > 3 && shown == reply.text)
        assertEquals(FinishReason.LENGTH, session.chat("Hi", SAMPLED).finishReason)
    }

    @Test fun `a cancel that comes before the runtime starts isn't lost`() = test {
        val session = model.session(overflow = Overflow.SLIDE)
        repeat(20) {
            val reply = async(start = CoroutineStart.UNDISPATCHED) { session.complete("Once", ENDLESS) }
            session.cancel()
            assertEquals(FinishReason.CANCELLED, reply.await().finishReason)
        }
    }

    @Test fun `cancelling a coroutine at any moment frees the session for the next call`() = test {
        val session = model.session("Be brief.", Overflow.SLIDE)
        for (milliseconds in listOf(0L, 0, 1, 2, 5, 20, 80)) {
            val job = launch { session.complete("Once", ENDLESS) }
            delay(milliseconds)
            job.cancel()
        }
        assertEquals(python.getJSONObject("first").ids("tokens"), session.chat(ODD_TEXT, SAMPLED).tokens)
    }

    @Test fun `a collector that stops or throws ends the reply, and the turn stays`() = test {
        val session = model.session(overflow = Overflow.SLIDE)
        assertEquals("\"", session.stream("Hi", ENDLESS).first())
        assertTrue(session.messages().last().content.startsWith("\""))
        assertFailsWith<ArithmeticException> { session.complete("Once", ENDLESS) { throw ArithmeticException() } }
        assertEquals("Hi", session.undo())
    }

    @Test fun `a collector may use the session`() = test {
        val session = model.session()
        session.stream("Hi", SAMPLED).collect { assertEquals(2, session.messages().size) }
    }

    @Test fun `closing during a reply cancels it, and closing twice is harmless`() = test {
        val session = model.session(overflow = Overflow.SLIDE)
        assertEquals(FinishReason.CANCELLED, session.complete("Once", ENDLESS) { session.close() }.finishReason)
        session.close()
        session.cancel()
        assertRefused(Kind.USAGE, "closed") { session.chat("Hi") }
        assertRefused(Kind.USAGE, "closed") { session.messages() }
    }

    @Test fun `closing a model during a reply closes its sessions alone, and frees it`() = test {
        val (own, folder) = ownModel()
        val session = own.session(overflow = Overflow.SLIDE)
        val (idle, others) = own.session() to model.session()
        assertTrue(isOpen(folder))
        assertEquals(FinishReason.CANCELLED, session.complete("Once", ENDLESS) { own.close() }.finishReason)
        assertFreedBeforeALoad(folder)
        own.close()
        assertRefused(Kind.USAGE, "closed") { idle.reset() }
        assertRefused(Kind.USAGE, "closed") { own.session() }
        assertEquals(emptyList(), others.messages())
    }

    @Test fun `a model is freed on another thread, and calls fail before that`() = test {
        val threads = ManagementFactory.getThreadMXBean()
        fun spent() = Thread.getAllStackTraces().keys.filter { it.name.startsWith("qnn-llama") }
            .associate { it.id to threads.getThreadCpuTime(it.id) }
        // The JVM loads classes in the first round.
        val (own, others) = List(2) {
            val (own, folder) = ownModel(npuPack)
            val session = own.session()
            val before = spent()
            val start = threads.currentThreadCpuTime
            own.close()
            val closing = threads.currentThreadCpuTime - start
            val refused = async(start = CoroutineStart.UNDISPATCHED) { runCatching { session.reset() } }
            assertTrue(refused.isCompleted && refused.await().isFailure)
            while (isOpen(folder)) delay(5)
            closing to spent().entries.sumOf { (id, time) -> time - (before[id] ?: 0) }
        }.last()
        assertTrue(own < others, "close took $own ns on the caller's thread, and $others ns on the library's")
    }

    @Test fun `a load that is cancelled, or whose listener throws, leaves nothing loaded`() = test {
        val folder = newFolder().also { pack.copyRecursively(it) }
        assertFreedBeforeALoad(folder) // or this load could wait for an earlier test's model
        val job = launch(start = CoroutineStart.UNDISPATCHED) { Model.load(folder) }
        while (!isOpen(folder)) Thread.sleep(1) // without suspending, so the job can't go on
        job.cancelAndJoin()
        assertFreedBeforeALoad(folder)
        assertFailsWith<ArithmeticException> {
            Model.load(folder) { if (it.stage == Progress.Stage.LOADING) throw ArithmeticException() }
        }
        assertFreedBeforeALoad(folder)
    }

    @Test fun `random calls from many threads either work or find the session closed`() = test {
        val (own, folder) = ownModel()
        val random = Random(0)
        repeat(12) { round ->
            val session = own.session(overflow = Overflow.SLIDE)
            val calls = listOf<suspend () -> Unit>(
                { session.complete("Once", ENDLESS) },
                { session.chat("Hi", SAMPLED) },
                { session.cancel() },
                { session.reset() },
                { own.session().close() },
                { if (round == 11) own.close() else session.close() },
            )
            val jobs = (calls + calls).map { call ->
                val wait = random.nextLong(40)
                launch(Dispatchers.IO) {
                    delay(wait)
                    try {
                        call()
                    } catch (error: QnnLlamaException) {
                        assertContains(error.message, "is closed")
                    }
                }
            }
            jobs.joinAll()
        }
        assertFreedBeforeALoad(folder)
    }

    private suspend fun ownModel(from: File = pack) = newFolder().also { from.copyRecursively(it) }.let {
        Model.load(it) to
            it
    }

    /** A load that fails at once leaves no time to free the model, unless it waits for that. */
    private suspend fun assertFreedBeforeALoad(folder: File) {
        assertRefused(Kind.MISSING, "doesn't exist") { Model.load(File("absent")) }
        assertFalse(isOpen(folder))
    }

    /** The runtime holds a pack's embedding open for as long as it is loaded. */
    private fun isOpen(folder: File) = File("/proc/self/fd").listFiles()!!.any {
        "${folder.name}/embedding" in runCatching { it.canonicalPath }.getOrDefault("")
    }
}
