package qnn.llama

import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.serialization.json.JsonObject
import java.io.File
import java.security.MessageDigest

internal const val MANIFEST = "pack.json"
internal const val CHECKSUM = "pack.sha256"
internal val SHA256 = Regex("[0-9a-f]{64}")

/** A file that a manifest lists. */
internal class PackFile(val path: String, val size: Long, val sha256: String) {
    companion object {
        private const val MAX_FILES = 100_000

        /** Only so that no sum overflows. Free space is checked apart. */
        private const val MAX_BYTES = Long.MAX_VALUE / (2 * MAX_FILES)
        private val NAME = Regex("""[^\\:\p{Cntrl}]{1,255}""")

        /** Of the runtime's `find_pack`. A server wrote these, and both paths and checksums become files' names. */
        fun allOf(found: JsonObject): List<PackFile> {
            val files = found.objects("files").map {
                PackFile(it.string("path"), it.string("size").toLongOrNull() ?: -1, it.string("sha256"))
            }
            if (files.size > MAX_FILES) unfit("over $MAX_FILES files")
            val taken = mutableSetOf(MANIFEST, CHECKSUM)
            for (file in files) {
                val isInside = file.path.split('/').all { NAME.matches(it) && it.trimEnd('.', ' ').isNotEmpty() }
                val isSound = file.size in 0..MAX_BYTES && SHA256.matches(file.sha256)
                if (!(isInside && isSound && taken.add(file.path))) unfit("\"${file.path.take(200)}\"")
            }
            return files
        }

        private fun unfit(what: String): Nothing = throw QnnLlamaException(
            QnnLlamaException.Kind.PACK,
            "The server's $MANIFEST lists $what, which no pack can have. Make it again with `qnn-llama pack`.",
        )
    }
}

/** `onRead` gets the size of each part. */
internal suspend fun sha256Of(file: File, onRead: (Int) -> Unit = {}): String {
    val (digest, buffer) = MessageDigest.getInstance("SHA-256") to ByteArray(1 shl 18)
    file.inputStream().use { input ->
        while (true) {
            currentCoroutineContext().ensureActive()
            val count = input.read(buffer).takeIf { it >= 0 } ?: break
            digest.update(buffer, 0, count)
            onRead(count)
        }
    }
    return digest.digest().joinToString("") { "%02x".format(it) }
}
