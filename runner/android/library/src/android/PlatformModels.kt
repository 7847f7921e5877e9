package qnn.llama

import android.content.Context
import java.io.File

/** The calls of [Model] that take a `Context`. */
abstract class PlatformModels internal constructor() {
    /**
     * Whether this device, with this app's libraries, can run a pack for these chips. It reads and downloads nothing.
     *
     * @param socs The pack's chips, as `qnn-llama show` lists them.
     */
    suspend fun availability(context: Context, vararg socs: String, options: LoadOptions = LoadOptions()) =
        Model.availabilityOn(socs.asList()) { Phone.of(context, options) }

    /**
     * Finds the pack for this device, checks it, and loads it: onto the NPU if the pack has this chip, or else the CPU.
     *
     * @param folders Each is a folder that [Pack.install] filled, a pack, a folder of packs for different chips, or
     * a further part of the pack.
     * @param onProgress Runs in the caller's coroutine.
     */
    suspend fun load(
        context: Context,
        vararg folders: File,
        options: LoadOptions = LoadOptions(),
        onProgress: suspend (Progress) -> Unit = {},
    ) = Model.loadOn(folders.asList(), onProgress) { Phone.of(context, options) }

    /**
     * Loads the pack as [load] does, runs a stored prompt, and frees it again. What fails is told on the page,
     * and not thrown. Close your own model first, or the device must hold both.
     */
    suspend fun selfTest(context: Context, vararg folders: File, options: LoadOptions = LoadOptions()): SelfTest {
        val (passed, page) = try {
            val answer = Model.afterFreeing {
                val phone = Phone.of(context, options)
                PackFolders(folders.asList()).use { pack ->
                    // If there is no pack to find, the page says why.
                    val soc = runCatching { phone.find(pack.folders).string("soc") }.getOrDefault(CPU)
                    phone.run("self_test", pack, engineOf(soc), jsonOf(), Listener { null })
                }
            }
            answer.boolean("passed") to answer.string("page").trimEnd()
        } catch (error: QnnLlamaException) {
            // These paths have the app's name.
            val own = listOf("${context.noBackupFilesDir}", context.applicationInfo.nativeLibraryDir)
            val cause = own.fold(error.message) { text, folder -> text.replace(folder, "LIBRARIES") }
            false to "qnn-llama's self-test couldn't start: $cause"
        }
        return SelfTest(passed, "$page\n${Phone.describe()}")
    }
}
