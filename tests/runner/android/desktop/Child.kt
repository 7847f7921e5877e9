package tests

import kotlinx.coroutines.runBlocking
import qnn.llama.Image
import qnn.llama.LoadOptions
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.Pack
import qnn.llama.Session
import java.awt.image.BufferedImage
import java.io.File
import java.nio.ByteBuffer

/** Another process for ProcessTest. It is compiled and run with the desktop jar, and no class of Android. */
fun main(arguments: Array<String>) = runBlocking {
    val (folder, urls) = File(arguments[1]) to arguments.drop(2)
    val sampled = Options(maxNewTokens = 12, temperature = 0.9, seed = -5)
    val onCpu = LoadOptions(soc = "cpu")
    when (arguments[0]) {
        "install" -> while (true) {
            for (url in urls) println(Pack.install(url, folder, onCpu).soc)
        }

        "ask" -> println(Model.availability("cpu"))

        "hold" -> Model.load(folder, options = onCpu).use { model ->
            println(model.name)
            readln()
            model.trim(weights = true)
            println(model.session().complete("Once", sampled).tokens)
        }

        "see" -> Model.load(folder).use { model ->
            val types =
                listOf(Model::class, Model.Companion::class, Session::class, Pack.Companion::class, Image::class)
            val members = types.flatMap { with(it.java) { listOf(*methods, *declaredMethods, *declaredConstructors) } }
            println(members.flatMap { it.genericParameterTypes.asList() }.filter { "android" in it.typeName })
            val colours = IntArray(70 * 30).also { ByteBuffer.wrap(File("photo.argb").readBytes()).asIntBuffer()[it] }
            val photo = BufferedImage(70, 30, BufferedImage.TYPE_INT_ARGB).apply {
                setRGB(0, 0, 70, 30, colours, 0, 70)
            }
            println(model.session().chat("What?", sampled, listOf(photo)).tokens)
        }
    }
}
