package qnn.llama

import java.nio.ByteBuffer

/** An image in a [Message]: an upright bitmap or, from [Session.messages], one that the session holds. */
class Image private constructor(private val bitmap: PlatformImage?, private val id: String?) {
    constructor(bitmap: PlatformImage) : this(bitmap, null)

    internal constructor(id: String) : this(null, id)

    /** Blocks while the runtime reads a bitmap. It asks for one row at a time, so no second copy is made. */
    internal fun idIn(session: Long): String {
        val given = bitmap ?: return checkNotNull(id)
        return given.withRows { readRow ->
            val (colours, bytes) = IntArray(given.width) to ByteBuffer.allocate(4 * given.width)
            val rows = Listener { wanted ->
                readRow(wanted.int("row"), colours)
                colours.forEachIndexed { x, argb -> bytes.putInt(4 * x, argb.rotateLeft(8)) }
                bytes.array()
            }
            val arguments = jsonOf("session" to session, "width" to given.width, "height" to given.height)
            Native.call("add_image", arguments, rows).string("id")
        }
    }

    override fun equals(other: Any?) = other is Image && bitmap == other.bitmap && id == other.id

    override fun hashCode() = (bitmap ?: id).hashCode()
}
