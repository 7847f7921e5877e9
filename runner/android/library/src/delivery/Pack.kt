package qnn.llama

import kotlinx.coroutines.withContext
import kotlinx.serialization.json.JsonObject
import java.io.File

/** A pack as this device sees it. It loads nothing. */
class Pack internal constructor(
    /** What to give to [Model.load]: the folder with pack.json, or the one that [install] filled. */
    val folder: File,
    json: JsonObject,
) {
    /** The pack's name for this device's chip, such as SM8650 or cpu. Its files are in a folder of this name. */
    val soc = json.string("soc")

    val engine = engineOf(soc)

    /** Of all the files that this device needs. */
    val bytes = json.objects("files").sumOf { it.long("size") }

    /** The files that this device needs and that are absent or of the wrong size: each one's path and bytes. */
    val missing: Map<String, Long> = json.objects("missing").associate { it.string("path") to it.long("size") }

    /** On Android, use the calls that take a `Context`. These don't know which chips the app's libraries cover. */
    companion object : PlatformPacks() {
        /**
         * The pack that [Model.load] would choose in these folders. Only pack.json and pack.sha256 need be there.
         *
         * @param soc A chip's part number, in place of the device's own.
         */
        suspend fun find(vararg folders: File, soc: String? = null, options: LoadOptions = LoadOptions()) =
            findOn(folders.asList()) { Device(options, soc ?: options.soc) }

        /** Installs, updates or repairs the pack in [folder], from the [url] of a folder that has pack.json. */
        suspend fun install(
            url: String,
            folder: File,
            options: LoadOptions = LoadOptions(),
            download: DownloadOptions = DownloadOptions(),
            onProgress: suspend (Progress) -> Unit = {},
        ) = installOn(Server(url, download), folder, onProgress) { Device(options) }

        internal suspend fun findOn(folders: List<File>, device: () -> Device) = withContext(Native.threads) {
            PackFolders(folders).use { pack ->
                val found = device().find(pack.folders)
                Pack(pack.asGiven(File(found.string("folder"))), found)
            }
        }

        internal suspend fun installOn(
            server: Server,
            folder: File,
            onProgress: suspend (Progress) -> Unit,
            device: () -> Device,
        ): Pack = relay(onProgress) { report ->
            withContext(Native.threads) {
                // A device on which the runtime can't load is told so before anything is written.
                val chooser = device().also { Native.load() }
                Pack(folder, Installation(server, Store(folder), chooser, report).run())
            }
        }
    }
}

/** How [Pack.install] fetches. */
class DownloadOptions(
    /** Such as Authorization. They go only to the URL's own scheme, host and port, and to none that it redirects to. */
    val headers: Map<String, String> = emptyMap(),
    /** How often in a row it tries again without gaining a byte. It waits half a second, and then twice as long. */
    val retries: Int = 5,
    /** It refuses an installation that has more left to fetch, after reading only the manifest. */
    val maxBytes: Long = Long.MAX_VALUE,
) {
    init {
        if (retries < 0 || maxBytes < 0) refuse("retries and maxBytes can't be negative. Give 0 or more.")
        for ((name, value) in headers) {
            // The value may be a secret, so no message has it.
            if (!Regex("[\\w-]+").matches(name) || value.any { it !in ' '..'~' }) {
                refuse("The header \"$name\" has a line break or another odd character. Use printable ASCII.")
            }
        }
    }
}
