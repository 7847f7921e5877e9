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
import java.io.File
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertTrue

/**
 * The sample as a user sees it, with the debug APK's manifest and assets. test_app.py fills the working folder:
 * the pack `brief` always gives reply.txt, and the pack `endless` never ends a reply.
 */
@RunWith(RobolectricTestRunner::class)
@Config(sdk = [31])
class SampleTest {
    private val application = RuntimeEnvironment.getApplication()
    private lateinit var screen: ActivityController<out Activity>
    private val views get() = textViews(screen.get().findViewById(android.R.id.content))
    private val status get() = views[0].text.toString()
    private val transcript get() = views[1].text.toString()

    @AfterTest fun leave() {
        if (!screen.get().isDestroyed) screen.pause().stop().destroy()
        waitUntil { !isLoaded() }
    }

    @Test fun `it loads, and gives Python's reply`() {
        open("brief")
        assertContains(status, "on SM8650, loaded in")
        val skel = application.noBackupFilesDir.walk().single { "Skel" in it.name }
        assertEquals("libQnnHtpV75Skel.so" to "v75", skel.name to skel.readText())
        send()
        waitUntil { button("Send") != null }
        assertEquals("> Hi\n\n${File("reply.txt").readText()}\n\n", transcript)
        assertContains(status, "tokens/s")
        assertFalse("Stopped" in status)
    }

    @Test fun `Stop ends a reply, and the chat goes on`() {
        open("endless")
        repeat(2) {
            send()
            button("Stop")!!.performClick()
            waitUntil { button("Send") != null }
            assertContains(status, "Stopped")
        }
    }

    @Test fun `leaving in mid-reply frees the model, and coming back loads it again`() {
        open("endless")
        send()
        assertTrue(isLoaded() && button("Stop") != null)
        leave()
        open("endless")
        send()
    }

    @Test fun `a phone whose skel wasn't shipped is told the remedy`() {
        open("brief", soc = "SM8550")
        assertContains(status, "with SM8550 added to --soc")
        assertFalse(button("Send")!!.isEnabled)
    }

    @Test fun `the self-test's page can be shared, also from the middle of a reply`() {
        open("endless")
        send()
        button("Self-test")!!.performClick()
        waitUntil { ShadowAlertDialog.getLatestAlertDialog() != null }
        val dialog = ShadowAlertDialog.getLatestAlertDialog()
        val page = shadowOf(dialog).message.toString()
        assertEquals("Passed", shadowOf(dialog).title, page)
        dialog.getButton(android.app.AlertDialog.BUTTON_POSITIVE).performClick()
        waitUntil { button("Send")?.isEnabled == true }
        val shared = shadowOf(application).nextStartedActivity.getParcelableExtra<Intent>(Intent.EXTRA_INTENT)
        assertEquals(page, shared!!.getStringExtra(Intent.EXTRA_TEXT))
    }

    private fun open(pack: String, soc: String = "SM8650") {
        ShadowBuild.setSystemOnChipModel(soc)
        application.applicationInfo.nativeLibraryDir = System.getProperty("java.library.path")
        File(pack).copyRecursively(File(application.filesDir, "packs"), overwrite = true)
        val launcher = application.packageManager.getLaunchIntentForPackage(application.packageName)!!
        val activity = Class.forName(launcher.component!!.className).asSubclass(Activity::class.java)
        screen = Robolectric.buildActivity(activity).setup()
        waitUntil { !status.startsWith("Loading") }
    }

    /** Returns when the reply's first piece is shown. */
    private fun send() {
        val before = transcript
        views.filterIsInstance<EditText>().single().setText("Hi")
        assertTrue(button("Send")!!.isEnabled, status)
        button("Send")!!.performClick()
        waitUntil { transcript.length > "$before> Hi\n\n".length }
    }

    private fun button(text: String) = views.find { it is Button && it.text.toString() == text }

    private fun textViews(view: View): List<TextView> = when (view) {
        is ViewGroup -> (0 until view.childCount).flatMap { textViews(view.getChildAt(it)) }
        else -> listOfNotNull(view as? TextView)
    }

    /** One task at a time, as an endless reply could keep the main thread from ever being idle. */
    private fun waitUntil(condition: () -> Boolean) {
        val (looper, deadline) = shadowOf(Looper.getMainLooper()) to System.nanoTime() + 120_000_000_000
        while (!condition()) {
            assertTrue(System.nanoTime() < deadline, "It never happened. The screen says: $status")
            if (looper.isIdle) Thread.sleep(5) else looper.runOneTask()
        }
    }

    /** The runtime holds a pack's embedding open for as long as it is loaded. */
    private fun isLoaded() = File("/proc/self/fd").listFiles()!!.any {
        "packs/embedding" in runCatching { it.canonicalPath }.getOrDefault("")
    }
}
