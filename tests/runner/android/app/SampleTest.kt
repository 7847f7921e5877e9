package tests

import android.app.Activity
import android.content.Intent
import android.os.Looper
import android.view.View
import android.view.ViewGroup
import android.widget.Button
import android.widget.EditText
import android.widget.TextView
import org.junit.runner.RunWith
import org.robolectric.Robolectric
import org.robolectric.RobolectricTestRunner
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.android.controller.ActivityController
import org.robolectric.annotation.Config
import org.robolectric.shadows.ShadowAlertDialog
import org.robolectric.shadows.ShadowBuild
import org.robolectric.shadows.ShadowPopupMenu
import java.io.File
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertTrue

/**
 * The sample as a user sees it, with the debug APK's manifest and assets. test_app.py fills the working folder:
 * the pack `brief` is for SM8650 and always gives reply.txt, and `endless` is for the CPU and never ends a reply.
 */
@RunWith(RobolectricTestRunner::class)
@Config(sdk = [31])
class SampleTest {
    private val application = RuntimeEnvironment.getApplication()
    private val server = PackServer(File("."))
    private lateinit var screen: ActivityController<out Activity>
    private val views get() = textViews(screen.get().findViewById(android.R.id.content))
    private val status get() = texts("status").singleOrNull()

    @AfterTest fun stop() = server.use { leave() }

    private fun leave() {
        if (!screen.get().isDestroyed) screen.pause().stop().destroy()
        waitUntil { !isLoaded() }
    }

    @Test fun `it installs a pack, gives Python's reply on the NPU, and has the chat again at the next start`() {
        open("brief")
        val skel = application.noBackupFilesDir.walk().single { "Skel" in it.name }
        assertEquals("libQnnHtpV75Skel.so" to "v75", skel.name to skel.readText())
        send()
        waitUntil { File(application.noBackupFilesDir, "chat.session").isFile && button("Send") != null }
        assertEquals(listOf("Hi", File("reply.txt").readText().trim()), texts("bubble"))
        assertContains(texts("note").single(), Regex("NPU · .* tokens/s · first token in [0-9.]+ s$"))
        assertContains(texts("subtitle").single(), "of 256 tokens")
        leave()
        launch()
        waitUntil { texts("bubble").size == 2 }
        choose("Update the model")
        waitUntil { button("Download") != null }
        views.single { it.text == "Back to the chat" }.performClick()
        waitUntil { texts("bubble").size == 2 }
        choose("New chat")
        waitUntil { texts("bubble").isEmpty() }
    }

    @Test fun `a Pixel chats on its CPU, and Stop ends a reply`() {
        open("endless", soc = "Tensor G4")
        repeat(2) { round ->
            send()
            button("Stop")!!.performClick()
            waitUntil { button("Send") != null }
            assertContains(texts("note")[round], Regex("CPU · .* · stopped"))
        }
        waitUntil { views.none { "${it.text}" == "New chat" } }
    }

    @Test fun `leaving in mid-reply frees the model, and coming back loads it again`() {
        open("endless")
        send()
        assertTrue(isLoaded() && button("Stop") != null)
        leave()
        launch()
        waitUntil { button("Send") != null }
        send()
    }

    @Test fun `a phone that can't run the pack is told the remedy, and fetches only the manifest`() {
        open("brief", soc = "SM8550")
        assertContains(status!!, "with SM8550 added to --soc")
        assertEquals(setOf("brief/pack.json", "brief/pack.sha256"), server.sent.keys)
    }

    @Test fun `a download shows its progress, and can be paused`() {
        server.spoil("endless/cpu/layers_0_2.bin") { it.copy(limit = 50_000, stalls = true) }
        startDownload("endless", "Tensor G4")
        waitUntil { status!!.startsWith("Downloading") && views.any { "run on the CPU" in it.text } }
        button("Pause")!!.performClick()
        waitUntil { status == "Paused" }
        server.reset()
        button("Download")!!.performClick()
        waitUntil { button("Send") != null }
    }

    @Test fun `the self-test's page can be shared, also from the middle of a reply`() {
        open("endless")
        send()
        choose("Self-test")
        waitUntil { ShadowAlertDialog.getLatestAlertDialog() != null }
        val dialog = ShadowAlertDialog.getLatestAlertDialog()
        val page = shadowOf(dialog).message.toString()
        assertEquals("Passed", shadowOf(dialog).title, page)
        dialog.getButton(android.app.AlertDialog.BUTTON_POSITIVE).performClick()
        waitUntil { button("Send") != null }
        val shared = shadowOf(application).nextStartedActivity.getParcelableExtra<Intent>(Intent.EXTRA_INTENT)
        assertEquals(page, shared!!.getStringExtra(Intent.EXTRA_TEXT))
    }

    private fun launch() {
        application.applicationInfo.nativeLibraryDir = System.getProperty("java.library.path")
        val launcher = application.packageManager.getLaunchIntentForPackage(application.packageName)!!
        val activity = Class.forName(launcher.component!!.className).asSubclass(Activity::class.java)
        screen = Robolectric.buildActivity(activity).setup()
    }

    private fun startDownload(pack: String, soc: String) {
        ShadowBuild.setSystemOnChipModel(soc)
        launch()
        waitUntil { status == "Give the address of a pack." }
        views.filterIsInstance<EditText>().single().setText("${server.url}/$pack")
        button("Download")!!.performClick()
        waitUntil { button("Pause") != null }
    }

    private fun open(pack: String, soc: String = "SM8650") {
        startDownload(pack, soc)
        waitUntil { button("Pause") == null }
    }

    /** Returns when the reply's first piece is shown. */
    private fun send() {
        val before = texts("bubble").size
        views.filterIsInstance<EditText>().single().setText("Hi")
        button("Send")!!.performClick()
        waitUntil { (texts("bubble").getOrNull(before + 1) ?: "…") != "…" }
    }

    private fun choose(title: String) {
        views.single { it.contentDescription == "More" }.performClick()
        val menu = ShadowPopupMenu.getLatestPopupMenu().menu
        menu.performIdentifierAction((0 until menu.size()).single { menu.getItem(it).title == title }, 0)
    }

    private fun texts(tag: String) = views.filter { it.tag == tag }.map { "${it.text}" }

    private fun button(text: String) = views.find { it is Button && it.text.toString() == text }

    private fun textViews(view: View): List<TextView> = when (view) {
        is ViewGroup -> (0 until view.childCount).flatMap { textViews(view.getChildAt(it)) }
        else -> listOfNotNull(view as? TextView)
    }

    /** One task at a time, as an endless reply could keep the main thread from ever being idle. */
    private fun waitUntil(condition: () -> Boolean) {
        val (looper, deadline) = shadowOf(Looper.getMainLooper()) to System.nanoTime() + 60_000_000_000
        while (!condition()) {
            assertTrue(System.nanoTime() < deadline, "It never happened. The screen says: ${views.map { it.text }}")
            if (looper.isIdle) Thread.sleep(5) else looper.runOneTask()
        }
    }

    /** The runtime holds a pack's embedding open for as long as it is loaded. */
    private fun isLoaded() = File("/proc/self/fd").listFiles()!!.any {
        "/embedding_0" in runCatching { it.canonicalPath }.getOrDefault("")
    }
}
