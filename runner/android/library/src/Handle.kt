package qnn.llama

import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.SupervisorJob
import kotlinx.coroutines.joinAll
import kotlinx.coroutines.launch
import kotlinx.coroutines.withContext
import kotlinx.serialization.json.JsonObject
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.withLock

/**
 * The runtime's number for a model, or for a session of [model].
 *
 * The runtime frees each on the thread that uses it last, which takes a while. So that is never the caller's.
 */
internal class Handle(
    val id: Long,
    private val model: Handle? = null,
    private val onFreed: () -> Unit = {},
) : AutoCloseable {
    /** Guards [closed], for a model and all its sessions. */
    private val monitor: Any = model?.monitor ?: Any()
    private var closed = false

    /** Each running call holds it for reading. */
    private val inUse = ReentrantReadWriteLock()

    val isOpen: Boolean get() = synchronized(monitor) { !closed && model?.isOpen != false }

    fun checkOpen() {
        if (isOpen) return
        if (model == null) refuse("The model is closed. Load it again.")
        refuse("The session is closed, or its model is. Open another.")
    }

    /** For calls that block. */
    fun <T> using(calls: () -> T): T {
        checkOpen()
        return inUse.readLock().withLock { if (model == null) calls() else model.inUse.readLock().withLock(calls) }
    }

    suspend fun await(name: String, arguments: Any, listener: Listener = Listener { null }): JsonObject {
        checkOpen()
        return withContext(Native.threads) { using { Native.call(name, arguments, listener) } }
    }

    /** For a request that returns at once, on any thread. After [close] it does nothing. */
    fun signal(name: String) = synchronized(monitor) { if (isOpen) Native.call(name, id) }

    override fun close() = synchronized(monitor) {
        if (isOpen) {
            closing.launch {
                Native.call("close", id) // which cancels the replies
                inUse.writeLock().withLock(onFreed)
            }
        }
        closed = true
    }

    companion object {
        private val closings = SupervisorJob()
        private val closing = CoroutineScope(closings + Native.threads)

        /** Returns when all that was closed before is freed. */
        suspend fun awaitFreed() = closings.children.toList().joinAll()
    }
}

/** A caller that fails or is cancelled never gets what `open` made, so what was given to `keep` is closed here. */
internal suspend fun <T : AutoCloseable> closingOnFailure(open: suspend (keep: (T) -> T) -> T): T {
    var kept: T? = null
    try {
        return open { it.also { kept = it } }
    } catch (error: Throwable) {
        kept?.close()
        throw error
    }
}
