package qnn.llama

import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.launch
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import kotlinx.serialization.json.JsonObject
import java.io.File

/** A loaded pack. Any thread may use it, and its sessions take turns on the NPU or the CPU. */
class Model private constructor(private val handle: Handle, info: JsonObject) : AutoCloseable {
    val name = info.string("name")

    /** The pack's chip that was loaded, such as SM8650 or cpu. */
    val soc = info.string("soc")

    val engine = info.enum<Engine>("engine")

    /** The most tokens that a conversation can hold. */
    val contextLength = info.int("context")

    /** The names that [session] takes as `adapter`, as they were when the pack was loaded. */
    val adapters = info.strings("adapters")

    /** The pack's own system prompt. */
    val system = info.stringOrNull("system")

    /** Whether messages may have images. */
    val readsImages = info.boolean("reads_images")

    /** Of the vectors that [embed] gives. Null for a model that generates or reranks. */
    val dimensions = info.stringOrNull("dimensions")?.toInt()

    /** True where Qualcomm's emulator stands in for the NPU, on x86. */
    val emulated = info.boolean("emulated")

    /** Whether the KV cache's memory is shared with an NPU. An NPU that can't share copies the cache for each call. */
    val sharedMemory = info.boolean("shared_memory")

    val loadSeconds = info.double("load_seconds")

    /**
     * Opens a conversation with a KV cache of its own.
     *
     * @param system The system prompt, by default the pack's. Sessions that share one prefill it once.
     * @param adapter The NAME of an adapters/NAME.safetensors in one of the folders that were loaded.
     * @param templateArgs Variables for the chat template, such as `"enable_thinking" to false`.
     * @param tools The session runs those that the model calls, until it has an answer.
     */
    suspend fun session(
        system: String? = null,
        overflow: Overflow = Overflow.ERROR,
        adapter: String? = null,
        templateArgs: Map<String, Any?> = emptyMap(),
        tools: List<Tool> = emptyList(),
        priority: Priority = Priority.FOREGROUND,
    ): Session {
        val byName = tools.associateBy { it.name }
        if (byName.size < tools.size) refuse("Two tools have the same name. Rename one.")
        val options = jsonOf(
            "system" to system,
            "overflow" to overflow,
            "adapter" to adapter,
            "template_args" to templateArgs,
            "priority" to priority,
        )
        val arguments = jsonOf("model" to handle.id, "options" to options)
        val opened = closingOnFailure { keep ->
            withContext(Native.threads) {
                keep(Handle(handle.using { Native.call("open_session", arguments) }.long("handle"), handle))
            }
        }
        return Session(opened, byName)
    }

    /** For an embedding model. Many texts at once are faster than one by one. */
    suspend fun embed(texts: List<String>, promptName: String? = null) = handle.encode(texts, null, promptName)

    /** For a reranker: all documents, the best first. */
    suspend fun rerank(query: String, documents: List<String>, promptName: String? = null): List<Relevance> =
        handle.encode(documents, query, promptName)
            .mapIndexed { index, each -> Relevance(index, each.vector[0], each.cutTokens) }
            .sortedByDescending { it.score }

    /** The ids of plain text. */
    suspend fun tokenize(text: String): List<Int> =
        handle.await("tokenize", jsonOf("model" to handle.id, "text" to text)).ints("tokens")

    /**
     * Frees the caches of idle sessions and, with [weights], the graphs too. Conversations stay, and the next reply
     * loads and prefills what it needs.
     */
    suspend fun trim(weights: Boolean = false) {
        handle.await("trim", jsonOf("model" to handle.id, "weights" to weights))
    }

    /** For Android's callback of this name. It returns at once, and does nothing to a closed model. */
    fun onTrimMemory(level: Int) {
        // A glance at another app isn't worth a prefill.
        if (level < TRIM_MEMORY_RUNNING_LOW || level == TRIM_MEMORY_UI_HIDDEN) return
        Native.background.launch {
            try {
                trim(weights = level >= TRIM_MEMORY_BACKGROUND)
            } catch (_: QnnLlamaException) {
                // It is closed, which frees more.
            }
        }
    }

    /**
     * Closes the model and its sessions, as [Session.close] does. Another thread frees them, and the next [load]
     * waits for that. Closing again does nothing.
     */
    override fun close() {
        handle.close()
    }

    /** On Android, use the calls that take a `Context`. These are for a desktop JVM. */
    companion object : PlatformModels() {
        private const val TRIM_MEMORY_RUNNING_LOW = 10
        private const val TRIM_MEMORY_UI_HIDDEN = 20
        private const val TRIM_MEMORY_BACKGROUND = 40

        private val loading = Mutex()

        /** Whether this machine can run a pack for these chips. It reads no pack. */
        suspend fun availability(vararg socs: String, options: LoadOptions = LoadOptions()) =
            availabilityOn(socs.asList()) { Device(options) }

        /** Loads a pack, with the lib folder of `qnn-llama build-runtime` as java.library.path. */
        suspend fun load(
            vararg folders: File,
            options: LoadOptions = LoadOptions(),
            onProgress: suspend (Progress) -> Unit = {},
        ) = loadOn(folders.asList(), onProgress) { Device(options) }

        internal suspend fun availabilityOn(socs: List<String>, device: () -> Device): Availability {
            if (socs.isEmpty()) refuse("No chip was given. Name the pack's, such as SM8650 and cpu.")
            return try {
                val soc = withContext(Native.threads) { device().choose(socs) }
                Availability.Available(soc, engineOf(soc))
            } catch (error: QnnLlamaException) {
                if (error.kind != QnnLlamaException.Kind.UNSUPPORTED) throw error
                Availability.Unsupported(error.message)
            }
        }

        internal suspend fun loadOn(
            folders: List<File>,
            onProgress: suspend (Progress) -> Unit,
            device: () -> Device,
        ): Model = closingOnFailure { keep ->
            relay(onProgress) { report -> afterFreeing { keep(open(device(), folders, report)) } }
        }

        /** One at a time, as a cancelled load holds the NPU's memory until it ends. */
        internal suspend fun <T> afterFreeing(load: suspend () -> T) = loading.withLock {
            Handle.awaitFreed()
            withContext(Native.threads) { load() }
        }

        private suspend fun open(device: Device, folders: List<File>, report: (Progress) -> Unit): Model {
            val caller = currentCoroutineContext()
            val listener = Listener { json ->
                val progress = Progress(json.enum("stage"), json.long("done"), json.long("total"))
                // Later the runtime would load on, and an exception would lose its handle.
                if (progress.stage == Progress.Stage.CHECKING) caller.ensureActive()
                report(progress)
                null
            }
            val pack = PackFolders(folders)
            try {
                val engine = engineOf(device.find(pack.folders).string("soc"))
                val loaded = device.run("load", pack, engine, jsonOf("progress" to true), listener)
                return Model(Handle(loaded.long("handle"), onFreed = pack::close), loaded.child("info"))
            } catch (error: Throwable) {
                pack.close()
                throw error
            }
        }
    }
}
