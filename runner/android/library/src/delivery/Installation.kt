package qnn.llama

import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.serialization.json.JsonObject
import qnn.llama.Progress.Stage
import qnn.llama.QnnLlamaException.Kind
import java.io.ByteArrayOutputStream
import java.io.File
import java.io.FileOutputStream
import java.io.IOException
import java.nio.file.Files
import java.nio.file.StandardCopyOption.REPLACE_EXISTING

/**
 * One call of [Pack.install]. It blocks. A file enters a version only whole and checked, and a version becomes current
 * only with all its files, so it may be killed at any point.
 */
internal class Installation(
    private val server: Server,
    private val store: Store,
    private val device: Device,
    private val report: (Progress) -> Unit,
) {
    /** Returns the runtime's `find_pack` for the installed version. */
    suspend fun run(): JsonObject = try {
        store.alone { installLatest() }
    } catch (cause: IOException) {
        val message = "${store.home.parent} can't be written: $cause. Free some storage, or choose another folder."
        throw QnnLlamaException(Kind.STORAGE, message, cause, paths = listOf(store.home.parentFile))
    }

    /** A file that is absent or wrong may only mean that the server has a new pack by now. */
    private suspend fun installLatest(): JsonObject {
        var (checksum, changes) = latestChecksum() to 0
        while (true) {
            try {
                return install(checksum)
            } catch (error: QnnLlamaException) {
                if (error.kind != Kind.MISSING && error.kind != Kind.DAMAGED) throw error
                checksum = latestChecksum().takeIf { it != checksum && ++changes <= MAX_CHANGES } ?: throw error
            }
        }
    }

    private suspend fun latestChecksum(): String {
        val text = ByteArrayOutputStream()
        try {
            server.read(CHECKSUM, 0, 64L..1024, text::write)
        } catch (_: Server.WrongSize) {
            text.reset()
        }
        return text.toString("UTF-8").trim().takeIf(SHA256::matches) ?: throw QnnLlamaException(
            Kind.PACK,
            "${server.nameOf(CHECKSUM)} is no checksum. Give the URL of the pack's files themselves, not of a page " +
                "about them, and see that the network needs no sign-in.",
        )
    }

    private suspend fun install(checksum: String): JsonObject {
        val version = store.version(checksum)
        val files = PackFile.allOf(describe(version, checksum))
        val lacking = reuse(files, version)
        val wanted = lacking.map { it.first.sha256 }.toSet()
        store.partials.listFiles().orEmpty().filter { it.name !in wanted }.forEach(::deleteTree)
        checkRoom(lacking)

        val meter = Meter(Stage.DOWNLOADING, files.sumOf { it.size })
        meter.add(files.sumOf { it.size } - lacking.sumOf { (file, source) -> if (source == null) left(file) else 0 })
        for ((file, source) in lacking) {
            currentCoroutineContext().ensureActive()
            val partial = partial(file.sha256)
            if (source == null) {
                fetch(file.path, file.sha256, file.size..file.size, meter)
            } else {
                Files.copy(source.toPath(), partial.toPath(), REPLACE_EXISTING)
            }
            moveInto(partial, File(version, file.path))
        }
        val found = device.find(listOf(version))
        store.switchTo(version)
        store.retire(store.versions())
        deleteTree(store.retired)
        return found
    }

    /** Fetches the manifest unless it is here, and has the runtime choose this device's files. */
    private suspend fun describe(version: File, checksum: String): JsonObject {
        val (manifest, stored) = File(version, MANIFEST) to File(version, CHECKSUM)
        if (!manifest.isFile || sha256Of(manifest) != checksum) {
            fetch(MANIFEST, checksum, 1..MAX_MANIFEST_BYTES, null)
            moveInto(partial(checksum), manifest)
        }
        if (stored.length() != 64L || stored.readText() != checksum) {
            moveInto(partial(CHECKSUM).apply { writeText(checksum) }, stored)
        }
        return device.find(listOf(version))
    }

    /**
     * Takes what other versions have of `files`. Returns those that `version` still lacks, each with a file to copy
     * it from if there is one: Android lets no app make a hard link.
     */
    private suspend fun reuse(files: List<PackFile>, version: File): List<Pair<PackFile, File?>> {
        val isTrusted = !device.options.verify && version == store.current
        val unsure = files.filterNot { isTrusted && File(version, it.path).hasSize(it.size) }
        store.retire(store.versions() - version)
        val others = (store.versions() - version + store.retired).flatMap { it.walk().filter(File::isFile) }
        val bySize = others.groupBy { it.length() }
        val candidates = unsure.associateWith { file ->
            listOf(File(version, file.path)).filter { it.hasSize(file.size) } + bySize[file.size].orEmpty()
        }
        val distinct = candidates.values.flatten().distinct()
        val meter = Meter(Stage.CHECKING, distinct.sumOf { it.length() })
        val checksums = distinct.associateWith { each -> sha256Of(each) { meter.add(it.toLong()) } }

        val lacking = mutableListOf<Pair<PackFile, File?>>()
        for ((file, places) in candidates) {
            val (target, source) = File(version, file.path) to places.find { checksums[it] == file.sha256 && it.isFile }
            when {
                source == target -> continue
                source == null -> lacking += file to null
                source.startsWith(store.retired) -> moveInto(source, target)
                tryLink(source, partial("link")) -> moveInto(partial("link"), target)
                else -> lacking += file to source
            }
        }
        deleteTree(store.retired)
        return lacking
    }

    private fun tryLink(source: File, link: File) = runCatching {
        link.delete()
        Files.createLink(link.toPath(), source.toPath())
    }.isSuccess

    private fun checkRoom(lacking: List<Pair<PackFile, File?>>) {
        val toFetch = lacking.filter { it.second == null }.sumOf { left(it.first) }
        if (toFetch > server.options.maxBytes) {
            val message = "The pack has $toFetch bytes left to fetch, and maxBytes is ${server.options.maxBytes}."
            throw QnnLlamaException(Kind.STORAGE, "$message Allow more.", bytes = toFetch)
        }
        val (needed, free) = lacking.sumOf { left(it.first) } to store.home.usableSpace
        if (needed > 0 && needed + SPARE_BYTES > free) {
            val megabytes = (needed + SPARE_BYTES - free) / 1_000_000 + 1
            val message = "The pack doesn't fit into ${store.home.parent}. Free $megabytes MB, and install again."
            throw QnnLlamaException(Kind.STORAGE, message, bytes = needed)
        }
    }

    /** Completes the partial file of this checksum. One that comes out wrong is fetched once more, from its start. */
    private suspend fun fetch(path: String, sha256: String, sizes: LongRange, meter: Meter?) {
        val partial = partial(sha256)
        repeat(2) {
            // A manifest's size isn't known, so only its checksum says whether it is whole.
            val mayBeWhole = partial.isFile && partial.length() in sizes
            if (mayBeWhole && sha256Of(partial) == sha256) return
            try {
                FileOutputStream(partial, true).use { output ->
                    if (partial.length() >= sizes.last) return@use
                    server.read(path, partial.length(), sizes) { bytes ->
                        output.write(bytes)
                        meter?.add(bytes.size.toLong())
                    }
                }
                if (sha256Of(partial) == sha256) return
            } catch (_: Server.WrongSize) {
                // It is as wrong as a file with another checksum.
            }
            meter?.add(-partial.length().coerceAtMost(sizes.last))
            Files.delete(partial.toPath())
        }
        val message = "${server.nameOf(path)} doesn't match its checksum. Upload the pack again, $CHECKSUM last."
        val bytes = sizes.last.takeIf { it == sizes.first }
        throw QnnLlamaException(Kind.DAMAGED, message, paths = listOf(File(path)), bytes = bytes)
    }

    private fun partial(name: String) = File(store.partials, name)

    private fun left(file: PackFile) = (file.size - partial(file.sha256).length()).coerceAtLeast(0)

    private fun File.hasSize(size: Long) = isFile && length() == size

    /** Reports about a thousand times, as each report may cost a screen a frame. */
    private inner class Meter(private val stage: Stage, private val total: Long) {
        private var done = 0L
        private var told: Long? = null

        fun add(bytes: Long) {
            done += bytes
            val step = if (done == total) -1 else done / (total / 1000 + 1)
            if (step != told) report(Progress(stage, done, total))
            told = step
        }
    }

    private companion object {
        const val MAX_CHANGES = 3
        const val MAX_MANIFEST_BYTES = 64L shl 20

        /** A phone with no storage left loses other apps' data. */
        const val SPARE_BYTES = 64L shl 20
    }
}
