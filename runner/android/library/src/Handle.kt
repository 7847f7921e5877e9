package qnn.llama

import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.SupervisorJob
import kotlinx.coroutines.joinAll
import kotlinx.coroutines.launch
import kotlinx.coroutines.withContext
import org.json.JSONObject
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.withLock

/**
 * The runtime's number for a model, or for a session of [model].
 *
 * The runtime frees each on the thread that uses it last, which takes a while. So that is never the caller's.
 */
internal class Handle(val id: Long, private val model: Handle? = null) {
    /** Guards [closed], for a model and all its sessions. */
    private val monitor: Any = model?.monitor ?: Any()
    private var closed = false

    /** Each running call holds it for reading. */
    private val inUse = ReentrantReadWriteLock()

    private val isOpen: Boolean get() = synchronized(monitor) { !closed && model?.isOpen != false }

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

    suspend fun await(name: String, arguments: Any): JSONObject {
        checkOpen()
        return withContext(Native.threads) { using { Native.call(name, arguments) } }
    }

    /** For a request that returns at once, on any thread. After [close] it does nothing. */
    fun signal(name: String) = synchronized(monitor) { if (isOpen) Native.call(name, id) }

    fun close() = synchronized(monitor) {
        if (isOpen) {
            closing.launch {
                Native.call("close", id) // which cancels the replies
                inUse.writeLock().withLock { }
            }
        }
        closed = true
    }

    companion object {
        private val closings = SupervisorJob()
        private val closing = CoroutineScope(closings + Native.threads)

        /** Returns when all that was closed before is freed. */
        suspend fun awaitFreed() = closings.children.toList().joinAll()

        /** For a call that makes a handle. A cancelled caller never gets the handle, so it is closed here. */
        suspend fun open(call: () -> JSONObject): JSONObject {
            var opened: JSONObject? = null
            try {
                return withContext(Native.threads) { call().also { opened = it } }
            } catch (cancelled: CancellationException) {
                opened?.let { Handle(it.getLong("handle")).close() }
                throw cancelled
            }
        }
    }
}
