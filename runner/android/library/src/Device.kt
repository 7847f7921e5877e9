package qnn.llama

import kotlinx.serialization.json.JsonObject
import qnn.llama.QnnLlamaException.Kind
import java.io.File

internal const val CPU = "cpu"

/** What runs a model. */
enum class Engine { NPU, CPU }

internal fun engineOf(soc: String) = if (soc == CPU) Engine.CPU else Engine.NPU

/** Whether this device can run a pack. */
sealed interface Availability {
    /** It would run the pack's chip [soc], such as SM8650 or cpu. */
    data class Available(val soc: String, val engine: Engine) : Availability

    data class Unsupported(val reason: String) : Availability
}

/**
 * Chooses among a pack's chips. Asking, finding, installing and loading all go through one, so they agree. It blocks.
 *
 * @param soc The device's chip. Null leaves that to the runtime.
 * @param whyNoNpu Set if the chip's NPU can't be used, whatever the pack has.
 */
internal open class Device(
    val options: LoadOptions,
    private val soc: String? = options.soc,
    private val whyNoNpu: String? = null,
) {
    /** Makes the libraries for this engine ready. Null if they lie beside the runtime's own. */
    open fun prepare(engine: Engine): File? = null

    fun choose(socs: List<String>) = call("check_device", jsonOf("socs" to socs)).string("soc")

    fun find(folders: List<File>) = call("find_pack", jsonOf("folders" to folders))

    /** For `load` and `self_test`. */
    fun run(name: String, pack: PackFolders, engine: Engine, fields: JsonObject, listener: Listener): JsonObject {
        val places = jsonOf("library_folder" to prepare(engine), "more_folders" to pack.extras)
        return call(name, fields.with("folders" to pack.folders), places, listener)
    }

    private fun call(
        name: String,
        fields: JsonObject,
        places: JsonObject = jsonOf(),
        listener: Listener = Listener { null },
    ): JsonObject {
        val given = JsonObject(options.toJson() + places).with("soc" to if (whyNoNpu == null) soc else CPU)
        try {
            return Native.call(name, fields.with("options" to given), listener)
        } catch (error: QnnLlamaException) {
            if (whyNoNpu == null || error.kind != Kind.UNSUPPORTED) throw error
            val remedy = if (CPU in error.socs) "Or allow the CPU." else "Or add cpu to the export's --soc."
            val message = "$whyNoNpu $remedy The pack is for ${error.socs.joinToString()}."
            throw QnnLlamaException(Kind.UNSUPPORTED, message, soc = soc, socs = error.socs)
        }
    }
}
