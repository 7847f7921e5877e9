package tests

import android.os.Build
import docs.delivery.getModel
import kotlinx.coroutines.async
import kotlinx.coroutines.awaitAll
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.launch
import org.json.JSONObject
import qnn.llama.DownloadOptions
import qnn.llama.Engine
import qnn.llama.Model
import qnn.llama.Pack
import qnn.llama.Progress
import qnn.llama.Progress.Stage
import qnn.llama.QnnLlamaException.Kind
import tests.PackServer.Response
import java.io.File
import java.nio.file.Files
import java.security.MessageDigest
import java.util.concurrent.atomic.AtomicBoolean
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertTrue

const val WEIGHTS = "cpu/layers_0_2.bin"

/** The file that only the update has. It also has another tokenizer.json.gzip. */
const val ADDED = "new folder/a+b é.txt"

fun versionsIn(folder: File) = folder.walk().filter { it.name == "pack.json" }.map { it.parentFile }.toList()

/** The packs `first` and `update` have SM8650 and cpu. With no Context, the CPU is asked for. */
class InstallTest {
    private val first = File("releases/first")
    private val update = File("releases/update")
    private val server = PackServer(first)
    private val folder = newFolder()

    @AfterTest fun stop() {
        server.close()
        Build.SOC_MODEL = "SM8650"
    }

    private suspend fun install(download: DownloadOptions = DownloadOptions(), onProgress: (Progress) -> Unit = {}) =
        Pack.install(server.url, folder, ON_CPU, download) { onProgress(it) }

    private suspend fun assertLoads(name: String) = Model.load(folder, options = ON_CPU).use {
        assertEquals(name, it.name)
        assertAsPython("complete", it.session().complete("Once", SAMPLED))
    }

    private fun sizes(pack: File, without: String = "SM8650") = pack.walk().filter(File::isFile)
        .associate { "${it.relativeTo(pack)}" to it.length() }.filterKeys { !it.startsWith(without) }

    /** Serves the first pack with another record for one file. */
    private fun serveListing(path: String, record: String, section: String = "files") {
        val copy = newFolder().also { first.copyRecursively(it) }
        val manifest = File(copy, "pack.json")
        val text = JSONObject(manifest.readText()).apply { getJSONObject(section).put(path, JSONObject(record)) }
        manifest.writeText("$text")
        val digest = MessageDigest.getInstance("SHA-256").digest(manifest.readBytes())
        File(copy, "pack.sha256").writeText(digest.joinToString("") { "%02x".format(it) })
        server.folder = copy
    }

    @Test fun `cut connections and a corrupt file end in a whole pack, and no good byte comes twice`() = test {
        val corrupts = AtomicBoolean(true)
        server.respond = { request ->
            val response = server.honestly(request).copy(limit = if (request.path == "pack.sha256") 40 else 9_001)
            if (request.path == WEIGHTS && request.start > 20_000 && corrupts.getAndSet(false)) response.body[7]++
            response
        }
        val reports = mutableListOf<Progress>()
        val installed = install { reports += it }
        assertEquals(sizes(first) + (WEIGHTS to 2 * File(first, WEIGHTS).length()), server.sent)
        assertEquals(sizes(first), sizes(versionsIn(folder).single()))
        assertEquals(Triple(folder, Engine.CPU, emptyMap()), with(installed) { Triple(folder, engine, missing) })
        val total = (sizes(first) - "pack.json" - "pack.sha256").values.sum()
        assertEquals(Progress(Stage.DOWNLOADING, 0, total), reports.first())
        assertEquals(Progress(Stage.DOWNLOADING, total, installed.bytes), reports.last())
        assertEquals(1, reports.zipWithNext().count { (before, after) -> after.done < before.done })
        assertLoads("first")
    }

    @Test fun `a phone gets the files of the chip that it then loads`() = test {
        for ((phone, soc, other) in listOf(Triple("SM8650", "SM8650", "cpu"), Triple("Tensor G4", "cpu", "SM8650"))) {
            Build.SOC_MODEL = phone
            server.reset()
            getModel(context(home = newFolder()), server.url) {}.use { assertEquals(soc, it.soc) }
            assertEquals(sizes(first, without = other), server.sent)
        }
        server.folder = npuPack
        server.reset()
        val error = assertRefused(Kind.UNSUPPORTED, "no Snapdragon") { Pack.install(context(), server.url, folder) }
        assertEquals(listOf("SM8650") to setOf("pack.json", "pack.sha256"), error.socs to server.sent.keys)
    }

    @Test fun `a cancel ends a stalled download, and the next call goes on inside the file`() = test {
        server.spoil(WEIGHTS) { it.copy(limit = 30_000, stalls = true) }
        val job = launch { install() }
        waitUntil { folder.walk().any { it.length() == 30_000L } }
        job.cancelAndJoin()
        assertRefused(Kind.MISSING, "no pack.json") { Model.load(folder) }
        server.respond = server::honestly
        install()
        assertEquals(sizes(first) + ("pack.sha256" to 128L), server.sent)
    }

    @Test fun `a server that ignores Range or is busy for a moment still gives a whole pack`() = test {
        var tries = 0
        server.respond = { request ->
            val whole = server.honestly(request.copy(headers = emptyMap()))
            when (if (request.path == WEIGHTS) ++tries else 0) {
                1 -> whole.copy(limit = 20_000)
                2 -> Response(503)
                3 -> whole.copy(limit = 50_000)
                else -> whole
            }
        }
        install()
        assertEquals(listOf(0, 20_000, 20_000, 50_000), server.requests.filter { it.path == WEIGHTS }.map { it.start })
        assertLoads("first")
    }

    @Test fun `redirects are followed with the range, and headers stay with their own server`() = test {
        PackServer(first).use { store ->
            store.spoil(WEIGHTS) { it.copy(limit = 60_000) }
            server.respond = { request ->
                val path = request.path.substringAfter('/')
                val (status, next) = if (request.path.startsWith("resolve/")) 307 to "/cache" else 302 to store.url
                Response(status, mapOf("Location" to "$next/$path"))
            }
            val secret = DownloadOptions(mapOf("Authorization" to "Bearer secret"))
            Pack.install("${server.url}/resolve/pack.json?key=1", folder, ON_CPU, secret)
            assertEquals(sizes(first), store.sent)
            assertEquals(setOf("Bearer secret"), server.requests.map { it.headers["authorization"] }.toSet())
            assertEquals(setOf("key=1"), server.requests.filter { "resolve" in it.path }.map { it.query }.toSet())
            assertEquals(setOf(null to ""), store.requests.map { it.headers["authorization"] to it.query }.toSet())
        }
    }

    @Test fun `an update fetches what changed, leaves an open model alone, and then deletes the old version`() = test {
        val mine = File(folder, "cpu/notes.txt").apply { parentFile.mkdirs() }.apply { writeText("mine") }
        install()
        val old = Model.load(folder, options = ON_CPU)
        server.folder = update
        server.reset()
        install()
        assertEquals(sizes(update).filterKeys { it == ADDED || "pack." in it || "tokenizer" in it }, server.sent)
        assertLoads("update")
        old.trim(weights = true)
        assertAsPython("complete", old.session().complete("Once", SAMPLED))
        assertEquals(2, versionsIn(folder).size)
        old.close()
        assertLoads("update")
        assertEquals(sizes(update), sizes(versionsIn(folder).single()))
        assertEquals("mine", mine.readText())
    }

    @Test fun `where no hard link can be made, as on Android, an update copies what is unchanged`() = test {
        install()
        val old = versionsIn(folder).single()
        File(folder, ".qnn-llama/partial/link/in the way").mkdirs()
        server.folder = update
        Model.load(folder, options = ON_CPU).use {
            install()
            val copy = File((versionsIn(folder) - old).single(), WEIGHTS)
            assertFalse(Files.isSameFile(copy.toPath(), File(old, WEIGHTS).toPath()))
        }
        assertEquals(File(first, WEIGHTS).length(), server.sent[WEIGHTS])
        assertLoads("update")
    }

    @Test fun `a pack that changes on the server in mid-file is installed as it is at the end`() = test {
        server.spoil("tokenizer.json.gzip") { response ->
            if (server.folder == update) response else response.copy(limit = 2).also { server.folder = update }
        }
        install()
        assertLoads("update")
        assertEquals(File(first, WEIGHTS).length(), server.sent[WEIGHTS])
        assertEquals(1, versionsIn(folder).size)
    }

    @Test fun `damaged and missing files are named by a load, and only they are fetched again`() = test {
        install()
        val version = versionsIn(folder).single().canonicalFile
        val weights = File(version, WEIGHTS).apply { writeBytes(readBytes().reversedArray()) }
        val error = assertRefused(Kind.DAMAGED, "checksum") { assertLoads("first") }
        assertEquals(listOf(weights) to weights.length(), error.paths to error.bytes)
        val tables = File(version, "tables.safetensors").apply { delete() }
        assertEquals(listOf(tables), assertRefused(Kind.MISSING, "is missing") { assertLoads("first") }.paths)
        assertEquals(folder to setOf(tables.name), Pack.find(folder, soc = "cpu").let { it.folder to it.missing.keys })
        server.reset()
        Pack.install(server.url, folder, ON_CPU.copy(verify = false))
        assertEquals(setOf("pack.sha256", tables.name), server.sent.keys)
        File(version, "pack.json").writeText("cut")
        server.reset()
        val stages = mutableSetOf<Stage>()
        install { stages += it.stage }
        assertEquals(setOf("pack.sha256", "pack.json", WEIGHTS), server.sent.keys)
        assertEquals(setOf(Stage.CHECKING, Stage.DOWNLOADING), stages)
        assertLoads("first")
    }

    @Test fun `calls at the same time fetch each file once`() = test {
        List(3) { async { install() } }.awaitAll()
        assertEquals(sizes(first) + ("pack.sha256" to 3 * 64L), server.sent)
    }

    @Test fun `an installed pack has its adapters, and those that the app puts beside it`() = test {
        server.folder = File("scratch/seeing")
        install()
        File(server.folder, "adapters/mine.safetensors").copyTo(File(folder, "adapters/own.safetensors"))
        Model.load(folder).use {
            assertEquals(listOf("mine", "own"), it.adapters)
            assertAsPython("adapter mine", it.session(adapter = "own").chat("Hi", SAMPLED))
        }
    }

    @Test fun `an update that fails says why, and the old pack still loads`() = test {
        install()
        server.folder = update
        val failures = listOf<Triple<Kind, String, (Response) -> Response>>(
            Triple(Kind.MISSING, "has no") { Response(404) },
            Triple(Kind.NETWORK, "status 401") { Response(401) },
            Triple(Kind.NETWORK, "answered 500") { Response(500) },
            Triple(Kind.NETWORK, "was cut") { it.copy(limit = 0) },
            Triple(Kind.NETWORK, "isn't HTTPS") { Response(302, mapOf("Location" to "file:pack.json")) },
            Triple(Kind.NETWORK, "redirects over") { Response(302, mapOf("Location" to "")) },
            Triple(Kind.DAMAGED, "checksum") { it.copy(body = it.body.reversedArray()) },
            Triple(Kind.DAMAGED, "checksum") { it.copy(body = it.body + 0) },
            Triple(Kind.DAMAGED, "checksum") { it.copy(200, mapOf("Content-Length" to ""), it.body + it.body) },
        )
        val errors = failures.map { (kind, reason, change) ->
            server.spoil("tokenizer.json.gzip", change)
            val url = "${server.url}?token=secret"
            assertRefused(kind, reason) { Pack.install(url, folder, ON_CPU, DownloadOptions(retries = 0)) }
        }
        assertEquals(listOf(404, 401, 500), errors.take(3).map { it.httpStatus })
        assertEquals(listOf(File("tokenizer.json.gzip")), errors.last().paths)
        assertTrue(errors.none { "secret" in it.message })
        server.spoil("pack.sha256") { it.copy(body = "<html>Sign in</html>".toByteArray()) }
        assertRefused(Kind.PACK, "is no checksum") { install() }
        server.spoil("pack.sha256") { it.copy(body = "0".repeat(64).toByteArray()) }
        assertRefused(Kind.DAMAGED, "pack.json") { install() }
        assertLoads("first")
    }

    @Test fun `a pack that is too large is refused before its files are fetched`() = test {
        val left = assertRefused(Kind.STORAGE, "maxBytes") { install(DownloadOptions(maxBytes = 0)) }.bytes
        assertEquals((sizes(first) - "pack.json" - "pack.sha256").values.sum(), left)
        serveListing("huge", """{size: ${2 * folder.totalSpace}, sha256: "${"a".repeat(64)}"}""")
        assertTrue(assertRefused(Kind.STORAGE, "Free") { install() }.bytes!! > folder.totalSpace)
        assertEquals(setOf("pack.json", "pack.sha256"), server.requests.map { it.path }.toSet())
    }

    @Test fun `a manifest can't name a file outside its folder`() = test {
        val sound = """{size: 1, sha256: "${"a".repeat(64)}"}"""
        val outside = File(folder, "outside").absolutePath
        for (path in listOf("../../outside", outside, "a\\..\\b", "c:x", "a//b", "pack.json", "a\u0000")) {
            serveListing(path, sound)
            assertRefused(Kind.PACK, "") { install() }
        }
        serveListing("adapters/a", """{size: 1, sha256: "../../outside"}""", "optional_files")
        assertRefused(Kind.PACK, "adapters/a") { install() }
        assertEquals(setOf("pack.json", "pack.sha256"), server.requests.map { it.path }.toSet())
        assertFalse(File(outside).exists())
    }

    @Test fun `mistakes are refused at once`() = test {
        for (url in listOf("", "packs/mine", "file:${first.absolutePath}", server.url.replace("//", "//me:secret@"))) {
            assertRefused(Kind.USAGE, "no URL") { Pack.install(url, folder) }
        }
        assertRefused(Kind.USAGE, "line break") { DownloadOptions(mapOf("Key" to "a\r\nb")) }
        val file = File(folder, "mine").apply { writeText("mine") }
        assertRefused(Kind.STORAGE, "another folder") { Pack.install(server.url, file) }
        assertRefused(Kind.USAGE, "negative") { DownloadOptions(retries = -1) }
        assertEquals("mine" to emptyList(), file.readText() to server.requests.toList())
    }
}
