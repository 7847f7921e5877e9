package tests

import android.os.Build
import android.system.Os
import qnn.llama.LoadOptions
import qnn.llama.Model
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import java.nio.file.Files
import kotlin.test.AfterTest
import kotlin.test.BeforeTest
import kotlin.test.Test
import kotlin.test.assertEquals

/** What the library does in an app before it loads. The app has the skels of Hexagon v73, v75 and v79. */
class LibrariesTest {
    private val home = newFolder()
    private val folder get() = File(home, "qnn-llama").listFiles()!!.single()
    private val skels get() = folder.listFiles()!!.filter { "Skel" in it.name }.associate { it.name to it.readText() }

    @BeforeTest @AfterTest
    fun restoreThePhone() {
        Build.SOC_MODEL = "SM8650"
        Os.variables.clear()
    }

    private suspend fun load(libraries: File = installed, options: LoadOptions = LoadOptions()) =
        Model.load(context(libraries, home), npuPack, options = options).close()

    @Test fun `only the phone's skel is unpacked, and only if it is missing or cut short`() = test {
        File(home, "qnn-llama/of an earlier release").mkdirs()
        load()
        assertEquals(mapOf("libQnnHtpV75Skel.so" to "v75"), skels)
        File(folder, "libQnnHtpV75Skel.so").writeText("own")
        load()
        assertEquals(listOf("own"), skels.values.toList())
        File(folder, "libQnnHtpV75Skel.so").writeText("v")
        load()
        assertEquals(listOf("v75"), skels.values.toList())
    }

    @Test fun `the skel is for the real chip, and a phone that names none gets all`() = test {
        Build.SOC_MODEL = "SM8750P"
        load(options = LoadOptions(soc = "SM8650"))
        assertEquals(listOf("v79"), skels.values.toList())
        Build.SOC_MODEL = "unknown"
        load()
        assertEquals(setOf("v73", "v75", "v79"), skels.values.toSet())
    }

    @Test fun `a phone that runs on its CPU stores no skel`() = test {
        Build.SOC_MODEL = "Tensor G4"
        Model.load(context(installed, home), File("releases/first")).close()
        assertEquals(emptyMap(), skels)
    }

    @Test fun `a self-test that can't start names no folder of the app`() = test {
        File(home, "qnn-llama").writeText("in the way")
        val page = Model.selfTest(context(installed, home), npuPack).page
        assertEquals(true to false, ("LIBRARIES/qnn-llama" in page) to ("$home" in page), page)
    }

    @Test fun `a skel that wasn't shipped or can't be unpacked gives the remedy`() = test {
        File(home, "qnn-llama").writeText("in the way")
        assertRefused(Kind.ENGINE, "Free some storage") { load() }
        Build.SOC_MODEL = "SM8850"
        assertRefused(Kind.UNSUPPORTED, "with SM8850 added to --soc") { load() }
    }

    @Test fun `the links follow an update of the app`() = test {
        load()
        val moved = newFolder()
        for (file in installed.listFiles()!!) Files.createLink(File(moved, file.name).toPath(), file.toPath())
        load(moved)
        assertEquals(File(moved, "libqnnllamaort.so").canonicalFile, File(folder, "libonnxruntime.so").canonicalFile)
    }

    @Test fun `the skel's folder comes first on the NPU's paths, once`() = test {
        load()
        val vendor = "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp"
        assertEquals(mapOf("ORT_DISABLE_TELEMETRY" to "1", "ADSP_LIBRARY_PATH" to "$folder;$vendor"), Os.variables)
        Os.variables += mapOf("ORT_DISABLE_TELEMETRY" to "0", "ADSP_LIBRARY_PATH" to "/a", "DSP_LIBRARY_PATH" to "/b")
        repeat(2) { load() }
        assertEquals(listOf("1", "$folder;/a", "$folder;/b"), Os.variables.values.toList())
    }
}
