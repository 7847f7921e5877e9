package tests

import android.os.Build
import docs.android.ask
import docs.android.download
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

/** What an app does on a phone: get a pack, and load it with a Context. */
class PhoneTest {
    /** The pack's binaries, under the names of two other chips. */
    private val twoChips = File("two-chips")

    @AfterTest fun restoreThePhone() {
        Build.SOC_MODEL = "SM8650"
        Build.VERSION.SDK_INT = 31
    }

    @Test fun `the docs' example gives Python's text`() = test {
        var shown = ""
        ask(context()) { shown += it }
        assertEquals(python.getString("docs"), shown)
        assertTrue(File("sky.session").isFile)
    }

    @Test fun `the pack is chosen by the phone's chip`() = test {
        val chips = mapOf("SM8650" to "SM8650", "sm8750P" to "SM8750", "QCS8550" to "SM8550")
        for ((part, chip) in chips) {
            Build.SOC_MODEL = part
            Model.load(context(), File(".")).use { assertEquals(chip, it.soc) }
        }
    }

    @Test fun `a phone that can't run the pack is told why`() = test {
        assertRefused(Kind.ENGINE, "useLegacyPackaging") { Model.load(context(newFolder()), pack) }
        Build.SOC_MODEL = "Tensor G4"
        assertRefused(Kind.ENGINE, "Tensor G4, which is no Snapdragon") { Model.load(context(), pack, twoChips) }
        Model.load(context(), pack, options = LoadOptions(soc = "SM8650")).close()
        Build.VERSION.SDK_INT = 30
        assertRefused(Kind.ENGINE, "needs Android 12") { Model.load(context(), pack) }
    }

    @Test fun `the self-test gives a page whether it passes, the load fails, or it can't start`() = test {
        val options = LoadOptions(power = Power.LOW_BALANCED, providerOptions = mapOf("rpc_control_latency" to "9"))
        val passed = Model.selfTest(context(), pack, options = options)
        assertTrue(passed.passed, passed.page)
        assertContains(passed.page, """power low_balanced, provider options ["rpc_control_latency"]""")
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
        assertRefused(Kind.PACK, "doesn't exist") { Model.load(File("absent")) }
        assertRefused(Kind.PACK, "no pack.json") { Model.load(copy) }
        pack.copyRecursively(copy)
        assertRefused(Kind.USAGE, "Both") { Model.load(pack, copy) }
        File(copy, "tables.safetensors").apply { writeBytes(readBytes().reversedArray()) }
        assertRefused(Kind.PACK, "tables.safetensors") { Model.load(copy) }
    }

    @Test fun `a pack loads from the parts that a store delivers`() = test {
        val (shared, chip) = newFolder() to newFolder()
        twoChips.copyRecursively(shared)
        File(shared, "SM8550").deleteRecursively()
        File(shared, "SM8750").renameTo(File(chip, "SM8750"))
        val binaries = File(chip, "SM8750").listFiles()!!.associate { "SM8750/${it.name}" to it.length() }
        Build.SOC_MODEL = "SM8750"
        assertEquals("SM8750" to binaries, Pack.find(shared, soc = "SM8750P").let { it.soc to it.missing })
        assertRefused(Kind.PACK, "is missing") { Model.load(context(), shared) }
        assertEquals(emptyMap(), Pack.find(chip, shared, soc = "SM8750").missing)
        Model.load(context(), chip, shared).use { assertAsPython("complete", it.session().complete("Once", SAMPLED)) }
    }

    @Test fun `the docs' download takes one chip's files, and mends one that was cut short`() = test {
        val (url, folder) = "file:${twoChips.absolutePath}" to newFolder()
        download(url, folder)
        File(folder, "tables.safetensors").writeText("cut")
        assertEquals(setOf("tables.safetensors"), Pack.find(folder).missing.keys)
        download(url, folder)
        Model.load(folder).use { assertEquals("SM8550", it.soc) }
        assertFalse(File(folder, "SM8750").exists())
    }
}
