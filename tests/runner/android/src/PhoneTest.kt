package tests

import android.os.Build
import docs.android.canChat
import qnn.llama.Availability
import qnn.llama.Engine
import qnn.llama.LoadOptions
import qnn.llama.Model
import qnn.llama.Pack
import qnn.llama.Power
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertTrue
import docs.android.ask as askAsTheDocs

/** What an app does on a phone: get a pack, and load it with a Context. */
class PhoneTest {
    /** The pack's binaries, under the names of two other chips. */
    private val twoChips = File("two-chips")
    private val both = File("releases/first")

    @AfterTest fun restoreThePhone() {
        Build.SOC_MODEL = "SM8650"
        Build.VERSION.SDK_INT = 31
    }

    @Test fun `the docs' example gives Python's text`() = test {
        for (example in listOf(::ask, ::askAsTheDocs)) {
            var shown = ""
            example(context()) { shown += it }
            assertEquals(python.getString("docs"), shown)
        }
        assertTrue(File("sky.session").isFile)
    }

    @Test fun `among packs, the one for the phone's chip goes before one for the CPU`() = test {
        val chips = mapOf("SM8650" to "cpu", "sm8750P" to "SM8750", "QCS8550" to "SM8550")
        for ((part, chip) in chips) {
            Build.SOC_MODEL = part
            Model.load(context(), File(".")).use { assertEquals(chip, it.soc) }
        }
    }

    @Test fun `asking, finding and loading agree on the NPU or the CPU, and on refusing the CPU`() = test {
        class Case(val phone: String, val soc: String, val why: String, val api: Int = 31, val app: String = "app")
        val cases = listOf(
            Case("SM8650-AB", "SM8650", ""),
            Case("Tensor G4", "cpu", "no Snapdragon"),
            Case("s5e9945", "cpu", "no Snapdragon"),
            Case("SM8750", "cpu", "--soc SM8750"),
            Case("SM7325", "cpu", "has SM7325"),
            Case("SM8650", "cpu", "needs Android 12", api = 30),
            Case("SM8650", "cpu", "SM8650 added to --soc", app = "scratch/cpu-app"),
            Case("unknown", "cpu", "no libraries for an NPU", app = "scratch/cpu-app"),
        )
        for (case in cases) {
            Build.SOC_MODEL = case.phone
            Build.VERSION.SDK_INT = case.api
            val app = context(home = newFolder(), assets = "${case.app}/assets")
            val engine = if (case.soc == "cpu") Engine.CPU else Engine.NPU
            assertEquals(Availability.Available(case.soc, engine), Model.availability(app, "SM8650", "cpu"))
            assertEquals(case.soc, Pack.find(app, both).soc)
            Model.load(app, both).use { assertEquals(case.soc to engine, it.soc to it.engine) }
            if (engine == Engine.NPU) continue
            val npuOnly = LoadOptions(allowCpu = false)
            val answer = Model.availability(app, "SM8650", "cpu", options = npuOnly) as Availability.Unsupported
            assertContains(answer.reason, case.why)
            assertTrue(Model.availability(app, "SM8650") is Availability.Unsupported)
            val error = assertRefused(Kind.UNSUPPORTED, case.why) { Model.load(app, both, options = npuOnly) }
            assertEquals(listOf("SM8650", "cpu"), error.socs)
            assertEquals(case.phone.takeIf { case.api > 30 && it != "unknown" }, error.soc)
        }
    }

    @Test fun `a phone that can't run the pack is told why`() = test {
        assertRefused(Kind.ENGINE, "useLegacyPackaging") { Model.load(context(newFolder()), pack) }
        assertRefused(Kind.USAGE, "no chip's name") { Model.availability(context(), "Pixel") }
        assertRefused(Kind.USAGE, "No chip") { Model.availability(context()) }
        Build.SOC_MODEL = "Tensor G4"
        assertRefused(Kind.UNSUPPORTED, "no Snapdragon") { Model.load(context(), npuPack, twoChips) }
        Model.load(context(), npuPack, options = LoadOptions(soc = "SM8650")).close()
        assertTrue(canChat(context()))
        Build.VERSION.SDK_INT = 29
        assertFalse(canChat(context()))
        assertRefused(Kind.UNSUPPORTED, "needs Android 11") { Model.load(context(), pack) }
    }

    @Test fun `the self-test gives a page whether it passes, the load fails, or it can't start`() = test {
        val options = LoadOptions(power = Power.LOW_BALANCED, providerOptions = mapOf("rpc_control_latency" to "9"))
        val passed = Model.selfTest(context(), npuPack, options = options)
        assertTrue(passed.passed, passed.page)
        assertContains(passed.page, """power low_balanced, provider options ["rpc_control_latency"]""")
        assertContains(Model.selfTest(context(), pack, options = LoadOptions(threads = 3)).page, Regex("Threads +3"))
        val failed = mapOf(
            "doesn't exist" to Model.selfTest(context(), File("absent")),
            "useLegacyPackaging" to Model.selfTest(context(newFolder()), pack),
        )
        for ((cause, result) in failed) {
            assertFalse(result.passed)
            assertContains(result.page, cause)
            assertContains(result.page, "Android 12 on Acme One, chip SM8650")
        }
    }

    @Test fun `the runtime knows every power mode`() = test {
        for (power in Power.entries) {
            Model.load(pack, options = LoadOptions(power = power)).use { assertFalse(it.sharedMemory) }
        }
    }

    @Test fun `folders with no pack, a damaged one or two that fit are refused`() = test {
        val copy = newFolder()
        assertRefused(Kind.USAGE, "No folder") { Model.load() }
        assertRefused(Kind.MISSING, "doesn't exist") { Model.load(File("absent")) }
        assertRefused(Kind.MISSING, "no pack.json") { Model.load(copy) }
        pack.copyRecursively(copy)
        assertRefused(Kind.USAGE, "Both") { Model.load(pack, copy) }
        File(copy, "tables.safetensors").apply { writeBytes(readBytes().reversedArray()) }
        assertRefused(Kind.DAMAGED, "tables.safetensors") { Model.load(copy) }
    }

    @Test fun `a pack loads from the parts that a store delivers`() = test {
        val (shared, chip) = newFolder() to newFolder()
        twoChips.copyRecursively(shared)
        File(shared, "SM8550").deleteRecursively()
        File(shared, "SM8750").renameTo(File(chip, "SM8750"))
        val binaries = File(chip, "SM8750").listFiles()!!.associate { "SM8750/${it.name}" to it.length() }
        Build.SOC_MODEL = "SM8750"
        assertEquals("SM8750" to binaries, Pack.find(shared, soc = "SM8750P").let { it.soc to it.missing })
        assertRefused(Kind.MISSING, "is missing") { Model.load(context(), shared) }
        assertEquals(emptyMap(), Pack.find(chip, shared, soc = "SM8750").missing)
        Model.load(context(), chip, shared).use {
            assertAsPython("on the NPU", it.session("Be brief.").chat(ODD_TEXT, SAMPLED))
        }
    }

    @Test fun `an app's own download takes one chip's files, and mends one that was cut short`() = test {
        val (url, folder) = "file:${twoChips.absolutePath}" to newFolder()
        download(url, folder)
        File(folder, "tables.safetensors").writeText("cut")
        assertEquals(setOf("tables.safetensors"), Pack.find(folder).missing.keys)
        download(url, folder)
        Model.load(folder).use { assertEquals("SM8550", it.soc) }
        assertFalse(File(folder, "SM8750").exists())
    }
}
