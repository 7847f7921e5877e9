package qnn.llama

import android.content.Context
import android.os.Build
import android.system.Os
import kotlinx.serialization.json.JsonObject
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE

/** Makes an app's process ready for the runtime. qnn_llama/targets/native/aar.py writes the [index]. */
internal class Phone private constructor(
    private val context: Context,
    private val index: JsonObject,
    /** Those that its NPU may need. */
    private val skels: Set<String>,
    options: LoadOptions,
    whyNoNpu: String?,
) : Device(options, options.soc ?: ownSoc, whyNoNpu) {
    /** A private folder with this chip's skel, and links to the installed libraries under their usual names. */
    override fun prepare(engine: Engine): File {
        // The system may empty a cache folder at any time, and the NPU reads its skel again after a restart.
        val home = File(context.noBackupFilesDir, ASSETS)
        val folder = File(home, index.string("digest"))
        try {
            home.listFiles()?.filter { it != folder }?.forEach(File::deleteRecursively)
            Files.createDirectories(folder.toPath())
            for (name in skels.takeIf { engine == Engine.NPU }.orEmpty()) {
                val skel = File(folder, name)
                if (skel.length() != index.child("skels").long(name)) unpack(skel)
            }
            val installed = context.applicationInfo.nativeLibraryDir
            index.strings("libraries").forEach { link(File(folder, USUAL_NAMES[it] ?: it), File(installed, it)) }
        } catch (cause: IOException) {
            throw notUnpacked(cause)
        }
        setEnvironment(folder)
        return folder
    }

    private fun unpack(skel: File) = replace(skel) { scratch ->
        scratch.outputStream().use { output ->
            context.assets.open("$ASSETS/skels/${skel.name}").use { it.copyTo(output) }
            output.fd.sync()
        }
    }

    /** Each update of the app moves the installed libraries. */
    private fun link(link: File, target: File) {
        if (link.canonicalFile == target.canonicalFile) return
        replace(link) { scratch -> Files.createSymbolicLink(scratch.toPath(), target.absoluteFile.toPath()) }
    }

    /** In one step, as another process of the app may be reading the file. */
    private fun replace(file: File, write: (File) -> Unit) {
        val scratch = File("$file.${System.nanoTime()}")
        try {
            write(scratch)
            Files.move(scratch.toPath(), file.toPath(), ATOMIC_MOVE)
        } finally {
            scratch.delete()
        }
    }

    /** The runtime would set these itself, but only the framework should change a running app's environment. */
    private fun setEnvironment(skels: File) {
        if (Os.getenv("ORT_DISABLE_TELEMETRY") != "1") Os.setenv("ORT_DISABLE_TELEMETRY", "1", true)
        // The DSP's loader prefers the second variable, where it is set.
        for ((name, default) in listOf("ADSP_LIBRARY_PATH" to VENDOR_FOLDERS, "DSP_LIBRARY_PATH" to null)) {
            val earlier = Os.getenv(name) ?: default ?: continue
            if (!earlier.startsWith("$skels;")) Os.setenv(name, "$skels;$earlier", true)
        }
    }

    companion object {
        private const val ASSETS = "qnn-llama"

        /** Our ONNX Runtime has another name in the APK, so that an app may have one of its own. */
        private val USUAL_NAMES = mapOf("libqnnllamaort.so" to "libonnxruntime.so")

        /** Where vendors keep the DSP's system libraries, which a skel needs. The DSP's loader splits at semicolons. */
        private const val VENDOR_FOLDERS =
            "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp"

        private val hasAndroid12 get() = Build.VERSION.SDK_INT >= Build.VERSION_CODES.S
        private val ownSoc get() = if (hasAndroid12) Build.SOC_MODEL.takeIf { it != Build.UNKNOWN } else null

        /** One line, with nothing that identifies a person. */
        fun describe() =
            "Android ${Build.VERSION.RELEASE} on ${Build.MANUFACTURER} ${Build.MODEL}, chip ${ownSoc ?: "unnamed"}"

        /** Blocks, and writes nothing. */
        fun of(context: Context, options: LoadOptions): Phone {
            checkRuntime(context)
            val index = try {
                parseObject(context.assets.open("$ASSETS/index.json").use { it.readBytes() })
            } catch (cause: IOException) {
                throw notUnpacked(cause)
            }
            val shipped = index.child("skels").keys
            // The first that is a known chip decides. A device that names none gets every skel to choose from.
            val chip = listOfNotNull(ownSoc, options.soc).firstNotNullOfOrNull { soc ->
                index.objects("chips").find { chip -> chip.strings("parts").any { soc.startsWith(it, true) } }
            }
            val rebuild = "Build the app again after `qnn-llama build-runtime --target android` with"
            val whyNoNpu = when {
                options.soc.equals(CPU, ignoreCase = true) -> null

                !hasAndroid12 -> "The NPU needs Android 12, and this device has ${Build.VERSION.RELEASE}. Update it."

                chip != null && chip.string("skel") !in shipped ->
                    "This device's ${chip.string("name")} needs ${chip.string("skel")}, which the app lacks. " +
                        "$rebuild ${chip.string("name")} added to --soc."

                shipped.isEmpty() -> "The app has no libraries for an NPU. $rebuild the pack's chips added to --soc."

                else -> null
            }
            return Phone(context, index, chip?.let { setOf(it.string("skel")) } ?: shipped, options, whyNoNpu)
        }

        private fun checkRuntime(context: Context) {
            // An older linker may skip relocations of a kind that it doesn't know, and crash instead of refusing.
            if (Build.VERSION.SDK_INT < Build.VERSION_CODES.R) {
                val message = "qnn-llama needs Android 11, and this device has ${Build.VERSION.RELEASE}."
                throw QnnLlamaException(Kind.UNSUPPORTED, message)
            }
            Native.load()
            if (!File(context.applicationInfo.nativeLibraryDir, "libqnn_llama.so").isFile) {
                val message = "libqnn_llama.so isn't unpacked. As the runtime opens its libraries by path, the " +
                    "app's build must set packaging.jniLibs.useLegacyPackaging = true."
                throw QnnLlamaException(Kind.ENGINE, message)
            }
        }

        private fun notUnpacked(cause: IOException): QnnLlamaException {
            val remedy = "Free some storage, and see that the app's build keeps assets/$ASSETS."
            return QnnLlamaException(Kind.ENGINE, "The libraries couldn't be unpacked: $cause. $remedy", cause)
        }
    }
}
