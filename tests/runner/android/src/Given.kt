package tests

import android.content.Context
import android.content.ContextWrapper
import android.content.pm.ApplicationInfo
import android.content.res.AssetManager
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.delay
import kotlinx.coroutines.runBlocking
import kotlinx.coroutines.withTimeout
import org.json.JSONObject
import qnn.llama.LoadOptions
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.QnnLlamaException
import java.io.File
import java.nio.file.Files
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith

/** test_kotlin.py fills the working folder with packs, and with what Python's sessions answered. */
val python = JSONObject(File("python.json").readText())
val pack = File("pack")
val model by lazy { runBlocking { Model.load(pack) } }
val seeing by lazy { runBlocking { Model.load(File("scratch/seeing")) } }

/** Those two are for the CPU. This one is for SM8650 alone, and runs on the emulator. */
val npuPack = File("scratch/npu")
val ON_CPU = LoadOptions(soc = "cpu")

const val ODD_TEXT = "a\u0000b 😀 é\n\"\\"
val SAMPLED = Options(maxNewTokens = 12, temperature = 0.9, seed = -5)

/** The schema lets the reply end only after longer than any test waits. */
val ENDLESS = Options(maxNewTokens = 1_000_000, jsonSchema = JSONObject("""{"type": "string", "minLength": 900000}"""))

/** All on one thread, as an app's coroutines are on its main thread. */
fun test(minutes: Long = 1, body: suspend CoroutineScope.() -> Unit) =
    runBlocking { withTimeout(minutes * 60_000, body) }

suspend fun waitUntil(condition: suspend () -> Boolean) {
    while (!condition()) delay(2)
}

fun JSONObject.ids(name: String) = getJSONArray(name).let { ids -> List(ids.length(), ids::getInt) }

fun newFolder(): File = Files.createTempDirectory(File("scratch").toPath(), "folder 😀").toFile()

inline fun assertRefused(kind: QnnLlamaException.Kind, reason: String, block: () -> Unit): QnnLlamaException {
    val error = assertFailsWith<QnnLlamaException>(block = block)
    assertContains(error.message, reason)
    assertEquals(kind, error.kind, error.message)
    return error
}

/** Where Android would have put the AAR's native libraries. */
val installed = File("app/jni/arm64-v8a")

fun context(libraries: File = installed, home: File = File("scratch"), assets: String = "app/assets"): Context =
    object : ContextWrapper(null) {
        override fun getFilesDir() = File(".")

        override fun getNoBackupFilesDir() = home

        override fun getAssets() = AssetManager(File(assets))

        override fun getApplicationInfo() = ApplicationInfo().apply { nativeLibraryDir = libraries.path }
    }
