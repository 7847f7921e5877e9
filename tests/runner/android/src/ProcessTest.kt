package tests

import qnn.llama.Model
import qnn.llama.Pack
import java.io.BufferedReader
import java.io.File
import kotlin.random.Random
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals

/** With a second JVM, which runs desktop/Child.kt on the desktop jar. */
class ProcessTest {
    private val server = PackServer(File("releases"))
    private val first = "${server.url}/first"
    private val update = "${server.url}/update"
    private val folder = newFolder()
    private lateinit var child: Process

    @AfterTest fun stop() {
        kill()
        server.close()
    }

    private fun start(vararg arguments: Any, lib: String = System.getProperty("java.library.path")): BufferedReader {
        val java = listOf("${System.getProperty("java.home")}/bin/java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
        val program =
            listOf("-Djava.library.path=$lib", "-cp", System.getProperty("desktop.class.path"), "tests.ChildKt")
        child = ProcessBuilder(java + program + arguments.map { "$it" })
            .redirectError(ProcessBuilder.Redirect.INHERIT).start()
        return child.inputStream.bufferedReader()
    }

    private fun kill() = child.destroyForcibly().waitFor()

    /** The load checks every file's checksum. */
    private suspend fun loadedName() = Model.load(folder, options = ON_CPU).use {
        assertAsPython("complete", it.session().complete("Once", SAMPLED))
        it.name
    }

    @Test fun `a process that is killed inside a file leaves the old pack, and its bytes are kept`() = test {
        Pack.install(first, folder, ON_CPU)
        for (path in listOf("pack.json", ADDED, "tokenizer.json.gzip")) {
            server.spoil("update/$path") { it.copy(limit = 777, stalls = true) }
            start("install", folder, update)
            waitUntil { folder.walk().any { it.length() == 777L } && "update/$path" in server.sent.keys }
            kill()
            assertEquals("first", loadedName())
        }
        server.respond = server::honestly
        Pack.install(update, folder, ON_CPU)
        assertEquals("update", loadedName())
        for ((path, count) in server.sent - "update/pack.sha256") assertEquals(File("releases/$path").length(), count)
    }

    /** The child swaps two versions for ever, so kills fall on checks, switches and clean-ups too. */
    @Test fun `a kill at any moment leaves a whole pack`() = test(minutes = 20) {
        Pack.install(first, folder, ON_CPU)
        val random = Random(0)
        repeat(System.getenv("QNN_LLAMA_TEST_KILLS")?.toInt() ?: 8) {
            assertEquals("cpu", start("install", folder, update, first).readLine())
            Thread.sleep(random.nextLong(100))
            assertEquals(128 + 9, kill(), "It had ended by itself")
            assertContains(setOf("first", "update"), loadedName())
        }
        Pack.install(update, folder, ON_CPU)
        assertEquals("update" to 1, loadedName() to versionsIn(folder).size)
    }

    @Test fun `an update leaves alone the version that another process has open`() = test {
        Pack.install(first, folder, ON_CPU)
        val output = start("hold", folder)
        assertEquals("first", output.readLine())
        Pack.install(update, folder, ON_CPU)
        child.outputStream.use { it.write('\n'.code) }
        assertEquals("${python.getJSONObject("complete").ids("tokens")}", output.readLine())
    }

    @Test fun `a machine on which the runtime can't load is unsupported`() {
        assertContains(
            start("ask", folder, lib = "$folder").readLine(),
            "Unsupported(reason=libqnn_llama.so didn't load",
        )
    }

    @Test fun `the desktop jar names no class of Android, and reads a BufferedImage`() {
        val expected = listOf("[]", "${python.getJSONObject("photo").ids("tokens")}")
        assertEquals(expected, start("see", "scratch/seeing").readLines())
    }
}
