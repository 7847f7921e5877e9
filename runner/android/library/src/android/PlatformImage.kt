package qnn.llama

import android.graphics.Bitmap

/** On a desktop JVM it is a `BufferedImage`. */
typealias PlatformImage = Bitmap

/** `use` may have any row written into an array, as ARGB. */
internal fun <T> Bitmap.withRows(use: ((row: Int, into: IntArray) -> Unit) -> T): T {
    if (isRecycled) refuse("The bitmap is recycled. Keep it until the reply has begun.")
    // ImageDecoder's bitmaps lie in the GPU's memory by default, where only `copy` can read them.
    val readable = (if (config == Bitmap.Config.HARDWARE) copy(Bitmap.Config.ARGB_8888, false) else this)
        ?: refuse("There is no memory to read the bitmap. Decode it at a smaller size.")
    try {
        return use { row, into -> readable.getPixels(into, 0, width, 0, row, width, 1) }
    } finally {
        if (readable !== this) readable.recycle()
    }
}
