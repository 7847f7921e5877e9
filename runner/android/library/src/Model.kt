package qnn.llama

import android.content.Context
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import org.json.JSONObject
import java.io.File

/** A pack that is loaded onto the NPU. Any thread may use it, and its sessions take turns on the NPU. */
class Model private constructor(private val handle: Handle, info: JSONObject) : AutoCloseable {
    val name: String = info.getString("name")

    /** The chip whose binaries were loaded, such as SM8650. */
    val soc: String = info.getString("soc")

    /** The most tokens that a conversation can hold. */
    val contextLength = info.getInt("context")

    /** The names that [session] takes as `adapter`, as they were when the pack was loaded. */
    val adapters = info.list<String>("adapters")

    /** The pack's own system prompt. */
    val system = info.stringOrNull("system")

    /** Whether messages may have images. */
    val readsImages = info.getBoolean("reads_images")

    /** True on x86, where Qualcomm's emulator stands in for the NPU. */
    val emulated = info.getBoolean("emulated")

    /** False if the device can't share memory with the NPU, so that each call copies the KV cache. */
    val sharedMemory = info.getBoolean("shared_memory")

    val loadSeconds = info.getDouble("load_seconds")

    /**
     * Opens a conversation with a KV cache of its own.
     *
     * @param system The system prompt. By default the pack's, whose cache is computed already.
     * @param adapter The NAME of an adapters/NAME.safetensors in one of the folders that were loaded.
     * @param templateArgs Variables for the chat template, such as `"enable_thinking" to false`.
     */
    suspend fun session(
        system: String? = null,
        overflow: Overflow = Overflow.ERROR,
        adapter: String? = null,
        templateArgs: Map<String, Any?> = emptyMap(),
    ): Session {
        val options =
            jsonOf("system" to system, "overflow" to overflow, "adapter" to adapter, "template_args" to templateArgs)
        val arguments = jsonOf("model" to handle.id, "options" to options)
        val opened = Handle.open { handle.using { Native.call("open_session", arguments) } }
        return Session(Handle(opened.getLong("handle"), handle))
    }

    /** The ids of plain text. */
    suspend fun tokenize(text: String): List<Int> =
        handle.await("tokenize", jsonOf("model" to handle.id, "text" to text)).list("tokens")

    /**
     * Closes the model and its sessions, as [Session.close] does. Another thread frees them, and the next [load]
     * waits for that. Closing again does nothing.
     */
    override fun close() {
        handle.close()
    }

    companion object {
        private val loading = Mutex()

        /**
         * Finds the pack for this phone's chip, checks it, and loads it onto the NPU. There is no CPU fallback.
         *
         * @param folders Each is a pack, a folder of packs for different chips, or a further part of the pack.
         */
        suspend fun load(context: Context, vararg folders: File, options: LoadOptions = LoadOptions()): Model =
            load(folders.asList()) { Phone.prepare(context, options) }

        /** The same for a desktop JVM, with the lib folder of `qnn-llama build-runtime` as java.library.path. */
        suspend fun load(vararg folders: File, options: LoadOptions = LoadOptions()): Model =
            load(folders.asList()) { options.toJson(null) }

        /**
         * Loads the pack as [load] does, runs a stored prompt, and frees it again. What fails is told on the page,
         * and not thrown. Close your own model first, or the NPU must hold both.
         */
        suspend fun selfTest(context: Context, vararg folders: File, options: LoadOptions = LoadOptions()): SelfTest {
            val phone = Phone.describe()
            return try {
                val answer = afterFreeing {
                    withContext(Native.threads) {
                        request("self_test", folders.asList(), Phone.prepare(context, options))
                    }
                }
                SelfTest(answer.getBoolean("passed"), "${answer.getString("page").trimEnd()}\n$phone")
            } catch (error: QnnLlamaException) {
                // These paths have the app's name.
                val own = listOf("${context.noBackupFilesDir}", context.applicationInfo.nativeLibraryDir)
                val cause = own.fold("${error.message}") { text, folder -> text.replace(folder, "LIBRARIES") }
                SelfTest(false, "qnn-llama's self-test couldn't start: $cause\n$phone")
            }
        }

        private suspend fun load(folders: List<File>, options: () -> JSONObject): Model {
            val loaded = afterFreeing { Handle.open { request("load", folders, options()) } }
            return Model(Handle(loaded.getLong("handle")), loaded.getJSONObject("info"))
        }

        /** One at a time, as a cancelled load holds the NPU's memory until it ends. */
        private suspend fun afterFreeing(load: suspend () -> JSONObject) = loading.withLock {
            Handle.awaitFreed()
            load()
        }

        private fun request(name: String, folders: List<File>, options: JSONObject) =
            Native.call(name, jsonOf("folders" to folders, "options" to options))
    }
}
