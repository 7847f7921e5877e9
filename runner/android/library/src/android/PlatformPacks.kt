package qnn.llama

import android.content.Context
import java.io.File

/** The calls of [Pack] that take a `Context`, and so know which chips the app's libraries cover. */
abstract class PlatformPacks internal constructor() {
    /** The pack that [Model.load] would choose in these folders. Only pack.json and pack.sha256 need be there. */
    suspend fun find(context: Context, vararg folders: File, options: LoadOptions = LoadOptions()) =
        Pack.findOn(folders.asList()) { Phone.of(context, options) }

    /**
     * Installs, updates or repairs the pack in [folder], with only the files that this device needs. Until it returns,
     * the folder loads as it did before. Called again after any failure, it goes on where it stopped.
     *
     * @param url Of the folder that has pack.json.
     * @param options Those that the app will load with, as they choose the chip. Without `verify`, the installed
     * version's files are checked only by their sizes.
     * @param onProgress Runs in the caller's coroutine.
     */
    suspend fun install(
        context: Context,
        url: String,
        folder: File,
        options: LoadOptions = LoadOptions(),
        download: DownloadOptions = DownloadOptions(),
        onProgress: suspend (Progress) -> Unit = {},
    ) = Pack.installOn(Server(url, download), folder, onProgress) { Phone.of(context, options) }
}
