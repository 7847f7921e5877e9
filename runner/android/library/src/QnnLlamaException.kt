package qnn.llama

import kotlinx.serialization.json.JsonObject
import java.io.File

/** Every failure of this library. The message names the cause and the remedy. A session stays as it was. */
class QnnLlamaException(
    val kind: Kind,
    override val message: String,
    cause: Throwable? = null,
    /** The files that are missing or damaged. */
    val paths: List<File> = emptyList(),
    /** The size of [paths], or the storage that an installation needs. */
    val bytes: Long? = null,
    /** An unsupported device's chip, if it names one. */
    val soc: String? = null,
    /** The chips that the pack is for. */
    val socs: List<String> = emptyList(),
    /** Of a prompt that doesn't fit, and the most that would. */
    val tokens: Int? = null,
    val contextLength: Int? = null,
    /** What the server answered. Null if it wasn't reached. */
    val httpStatus: Int? = null,
    /** The reply that is no value of the wanted class. */
    val reply: Reply? = null,
) : RuntimeException(message, cause) {
    internal constructor(json: JsonObject) : this(
        json.enum("kind"),
        json.string("message"),
        paths = json.strings("paths").map(::File),
        bytes = json.stringOrNull("bytes")?.toLongOrNull(),
        soc = json.stringOrNull("soc"),
        socs = json.strings("socs"),
        tokens = json.stringOrNull("tokens")?.toIntOrNull(),
        contextLength = json.stringOrNull("context")?.toIntOrNull(),
    )

    enum class Kind {
        /** An argument, option or file is wrong, or the model or session is closed. */
        USAGE,

        /** The folder holds no pack that this release can read. */
        PACK,

        /** The NPU, the CPU or their libraries failed. */
        ENGINE,

        /** The prompt doesn't fit the context. */
        CONTEXT_OVERFLOW,

        /** A fault in this library. */
        INTERNAL,

        /** This device can run none of the pack's chips. */
        UNSUPPORTED,

        /** Files of the pack are absent, here or on the server. */
        MISSING,

        /** Files of the pack have the wrong size or checksum, here or on the server. */
        DAMAGED,

        /** The server can't be reached, or refuses. */
        NETWORK,

        /** An installation needs more room than there is or than it may take, or can't write. */
        STORAGE,

        /** The reply is no value of the wanted class, mostly because it was cut off. */
        DECODING,
    }
}

internal fun refuse(message: String): Nothing = throw QnnLlamaException(QnnLlamaException.Kind.USAGE, message)
