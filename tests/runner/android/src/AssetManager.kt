package android.content.res

import java.io.File
import java.io.InputStream

/** Comes before Android's class on the class path, as that one needs a phone's native library. */
class AssetManager(private val folder: File) {
    fun open(name: String): InputStream = File(folder, name).inputStream()
}
