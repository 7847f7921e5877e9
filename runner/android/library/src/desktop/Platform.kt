package qnn.llama

import java.awt.image.BufferedImage

// The jar has these in place of src/android, so that none of its signatures names a class of Android.

/** On Android it is a `Bitmap`. */
typealias PlatformImage = BufferedImage

/** `use` may have any row written into an array, as ARGB. */
internal fun <T> BufferedImage.withRows(use: ((row: Int, into: IntArray) -> Unit) -> T): T =
    use { row, into -> getRGB(0, row, width, 1, into, 0, width) }

/** On Android it has the calls of [Model] that take a `Context`. */
abstract class PlatformModels internal constructor()

/** On Android it has the calls of [Pack] that take a `Context`. */
abstract class PlatformPacks internal constructor()
