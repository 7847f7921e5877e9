package qnn.llama

import android.content.Context
import android.os.Build
import android.system.Os
import org.json.JSONObject
import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE

/** Makes an app's process ready for the runtime. qnn_llama/targets/native/aar.py writes what it reads. */
internal object Phone {
    private const val ASSETS = "qnn-llama"

    /** Our ONNX Runtime has another name in the APK, so that an app may have one of its own. */
    private val USUAL_NAMES = mapOf("libqnnllamaort.so" to "libonnxruntime.so")

    /** Where vendors keep the DSP's system libraries, which a skel needs. The DSP's loader splits at semicolons. */
    private const val VENDOR_FOLDERS =
        "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp"

    private val hasAndroid12 get() = Build.VERSION.SDK_INT >= Build.VERSION_CODES.S
    private val soc get() = if (hasAndroid12) Build.SOC_MODEL.takeIf { it != Build.UNKNOWN } else null

    /** One line, with nothing that identifies a person. */
    fun describe() =
        "Android ${Build.VERSION.RELEASE} on ${Build.MANUFACTURER} ${Build.MODEL}, chip ${soc ?: "unnamed"}"

    /** Blocks. Returns the options of the runtime's `load`. */
    fun prepare(context: Context, options: LoadOptions): JSONObject {
        if (!hasAndroid12) unusable("qnn-llama needs Android 12, and this device has ${Build.VERSION.RELEASE}.")
        val installed = File(context.applicationInfo.nativeLibraryDir)
        if (!File(installed, "libqnn_llama.so").isFile) {
            unusable(
                "libqnn_llama.so isn't unpacked. The app must run as arm64-v8a, and as the runtime opens its " +
                    "libraries by path, its build must set packaging.jniLibs.useLegacyPackaging = true.",
            )
        }
        val folder = try {
            gatherLibraries(context, installed, listOfNotNull(soc, options.soc))
        } catch (cause: IOException) {
            val remedy = "Free some storage, and see that the app's build keeps assets/$ASSETS."
            unusable("The NPU's libraries couldn't be unpacked: $cause. $remedy", cause)
        }
        setEnvironment(folder)
        return options.copy(soc = options.soc ?: soc).toJson(folder)
    }

    /** A private folder with this chip's skel, and links to the installed libraries under their usual names. */
    private fun gatherLibraries(context: Context, installed: File, socs: List<String>): File {
        val index = JSONObject(context.assets.open("$ASSETS/index.json").use { it.readBytes().decodeToString() })
        val skels = skelsFor(socs, index)
        // The system may empty a cache folder at any time, and the NPU reads its skel again after a restart.
        val home = File(context.noBackupFilesDir, ASSETS)
        val folder = File(home, index.getString("digest"))
        home.listFiles()?.filter { it != folder }?.forEach(File::deleteRecursively)
        Files.createDirectories(folder.toPath())
        for (name in skels) {
            val skel = File(folder, name)
            if (skel.length() != index.getJSONObject("skels").getLong(name)) unpack(context, skel)
        }
        val libraries = index.list<String>("libraries")
        libraries.forEach { link(File(folder, USUAL_NAMES[it] ?: it), File(installed, it)) }
        return folder
    }

    /** The first of `socs` that is a known chip decides. A device that names none gets every skel to choose from. */
    private fun skelsFor(socs: List<String>, index: JSONObject): List<String> {
        val shipped = index.getJSONObject("skels").keys().asSequence().sorted().toList()
        val chips = index.list<JSONObject>("chips")
        val chip = socs.firstNotNullOfOrNull { soc ->
            chips.find { chip -> chip.list<String>("parts").any { soc.startsWith(it, ignoreCase = true) } }
        } ?: return if (socs.isEmpty()) shipped else emptyList() // no pack is for such a chip
        val (name, skel) = chip.getString("name") to chip.getString("skel")
        if (skel !in shipped) {
            unusable(
                "This device's $name needs $skel, and the app has only ${shipped.joinToString()}. Build the app " +
                    "again after `qnn-llama build-runtime --target android` with $name added to --soc.",
            )
        }
        return listOf(skel)
    }

    private fun unpack(context: Context, skel: File) = replace(skel) { scratch ->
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

    private fun unusable(message: String, cause: Throwable? = null): Nothing =
        throw QnnLlamaException(QnnLlamaException.Kind.ENGINE, message, cause)
}
