package qnn.llama

import kotlinx.coroutines.delay
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import java.io.File
import java.io.IOException
import java.nio.channels.FileChannel
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE
import java.nio.file.StandardOpenOption.CREATE
import java.nio.file.StandardOpenOption.READ
import java.nio.file.StandardOpenOption.WRITE
import java.util.concurrent.ConcurrentHashMap

/**
 * The versions of an installed pack. All is in one hidden folder, and nothing beside that is written or deleted:
 *
 *     current         the name of the version that loads
 *     VERSION/        a pack, named by its manifest's checksum
 *     VERSION.lock    held shared by each process that has it open
 *     partial/SHA256  the start of a file
 *     retired/        versions that nobody has open, until their files are reused or deleted
 *     install.lock    held by the one installation that may run
 *
 * A process loses its lock on a file when it closes any channel to that file, so it keeps count of its own users.
 */
internal class Store(folder: File) {
    val home = File(runCatching { folder.canonicalFile }.getOrDefault(folder.absoluteFile), ".qnn-llama")
    val partials = File(home, "partial")
    val retired = File(home, "retired")
    private val pointer = File(home, "current")
    private val installing get() = installations.computeIfAbsent(home) { Mutex() }

    val current: File?
        get() = runCatching { pointer.readText() }.getOrNull()?.takeIf(VERSION::matches)?.let { File(home, it) }

    fun version(checksum: String) = File(home, checksum.take(32))

    fun versions() = home.listFiles().orEmpty().filter { VERSION.matches(it.name) }

    /** Waits for other installations, in this process and in others. */
    suspend fun <T> alone(install: suspend () -> T): T = installing.withLock {
        Files.createDirectories(partials.toPath())
        lockFile("install").use { file ->
            while (file.tryLock() == null) delay(POLL_MILLISECONDS)
            install()
        }
    }

    /** In one step, and only when the version's files would outlast a power cut. */
    fun switchTo(version: File) {
        if (current == version) return
        version.walk().filter(File::isDirectory).forEach(::syncFolder)
        moveInto(File(partials, pointer.name).apply { writeText(version.name) }, pointer)
        syncFolder(home)
    }

    /** Moves those of `versions` that aren't current or open into [retired]. Call it within [alone]. */
    fun retire(versions: List<File>) = synchronized(readers) {
        for (version in versions.filter { it != current && it !in readers }) {
            lockFile(version.name).use { file ->
                if (file.tryLock() == null) return@use
                val place = Files.createTempDirectory(Files.createDirectories(retired.toPath()), null)
                Files.move(version.toPath(), place.resolve(version.name), ATOMIC_MOVE)
                File("$version.lock").delete()
            }
        }
    }

    /** Null if nothing is installed. */
    fun leaseCurrent(): Lease? {
        while (true) {
            val lease = Lease(current ?: return null)
            // An update may have retired it in between.
            if (current == lease.folder) return lease else lease.close()
        }
    }

    /** Keeps a version's files. The last lease on one that was replaced deletes it. */
    inner class Lease(val folder: File) : AutoCloseable {
        init {
            synchronized(readers) { readers.getOrPut(folder) { Readers(lockShared(folder)) }.count++ }
        }

        override fun close() {
            synchronized(readers) { if (--readers.getValue(folder).count == 0) readers.remove(folder)?.lock?.close() }
            if (current == folder || !installing.tryLock()) return
            try {
                lockFile("install").use { file ->
                    if (file.tryLock() == null) return
                    retire(listOf(folder))
                    deleteTree(retired)
                }
            } catch (_: IOException) {
                // The next installation deletes it.
            } finally {
                installing.unlock()
            }
        }
    }

    /** Null in a folder that can't be written or locked, where no update can run either. */
    private fun lockShared(version: File): FileChannel? {
        val file = runCatching { lockFile(version.name) }.getOrNull() ?: return null
        return file.takeIf { runCatching { it.lock(0, Long.MAX_VALUE, true) }.onFailure { file.close() }.isSuccess }
    }

    private fun lockFile(name: String) = FileChannel.open(File(home, "$name.lock").toPath(), CREATE, READ, WRITE)

    private class Readers(val lock: FileChannel?, var count: Int = 0)

    private companion object {
        const val POLL_MILLISECONDS = 100L
        val VERSION = Regex("[0-9a-f]{32}")
        val installations = ConcurrentHashMap<File, Mutex>()
        val readers = mutableMapOf<File, Readers>()
    }
}

/** `target` is either as it was, or all of `file`, whenever the process or the power ends. */
internal fun moveInto(file: File, target: File) {
    FileChannel.open(file.toPath(), WRITE).use { it.force(true) }
    Files.createDirectories(target.toPath().parent)
    Files.move(file.toPath(), target.toPath(), ATOMIC_MOVE)
}

/** Unlike `deleteRecursively`, it follows no link. */
internal fun deleteTree(folder: File) {
    if (folder.exists()) Files.walk(folder.toPath()).use { it.sorted(reverseOrder()).forEach(Files::delete) }
}

/** Windows can't open a folder, and needn't. */
private fun syncFolder(folder: File) {
    runCatching { FileChannel.open(folder.toPath(), READ).use { it.force(true) } }
}
