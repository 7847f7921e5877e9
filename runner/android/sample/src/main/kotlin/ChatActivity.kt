package qnn.llama.sample

import android.app.Activity
import android.app.AlertDialog
import android.content.Intent
import android.graphics.Typeface
import android.os.Bundle
import android.view.View
import android.widget.FrameLayout
import android.widget.PopupMenu
import android.widget.TextView
import kotlinx.coroutines.Job
import kotlinx.coroutines.MainScope
import kotlinx.coroutines.awaitCancellation
import kotlinx.coroutines.cancel
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.coroutineScope
import kotlinx.coroutines.launch
import qnn.llama.Availability
import qnn.llama.Model
import qnn.llama.Pack
import qnn.llama.QnnLlamaException
import qnn.llama.QnnLlamaException.Kind
import java.io.File

/** The chips that your pack was exported for. */
private val SOCS = arrayOf("SM8650", "SM8750", "cpu")

/** Where `adb push` puts a pack, or several for different chips. */
private val PUSHED = File("/data/local/tmp/packs")

/** Gets a model onto the phone, and keeps it loaded for a [Chat]. It does one thing at a time. */
class ChatActivity : Activity() {
    private val scope = MainScope()
    private val frame by lazy { FrameLayout(this).apply { fitsSystemWindows = true } }
    private val download by lazy { DownloadScreen(this) }
    private val preferences by lazy { getPreferences(MODE_PRIVATE) }
    private val installed by lazy { File(noBackupFilesDir, "pack") }
    private val folder get() = if (PUSHED.isDirectory && !installed.isDirectory) PUSHED else installed
    private var task: Job? = null
    private var model: Model? = null

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContentView(frame)
        download.address.setText(preferences.getString("address", ""))
        download.action.setOnClickListener { if (task?.isActive == true) offerDownload("Paused") else install() }
        download.back.setOnClickListener { start { chat() } }
        download.selfTest.setOnClickListener { selfTest() }
        scope.launch { download.device.text = describeDevice() }
        start { chat() }
    }

    override fun onTrimMemory(level: Int) {
        super.onTrimMemory(level)
        model?.onTrimMemory(level)
    }

    override fun onDestroy() {
        scope.cancel()
        super.onDestroy()
    }

    private suspend fun describeDevice() = when (val answer = Model.availability(this, *SOCS)) {
        is Availability.Available -> "It will run on the ${answer.engine}. Nothing that you write leaves this device."
        is Availability.Unsupported -> answer.reason
    }

    /** Ends what was running, which closes the model. */
    private fun start(work: suspend () -> Unit) {
        val earlier = task
        task = scope.launch {
            earlier?.cancelAndJoin()
            show(download.apply { showBusy() })
            try {
                work()
            } catch (error: QnnLlamaException) {
                val isLocal = error.paths.any { it.isAbsolute } && error.kind in setOf(Kind.MISSING, Kind.DAMAGED)
                val note = if (isLocal) "The model isn't whole. Download fetches what it lacks." else error.message
                show(download.apply { showIdle(note) })
            }
        }
    }

    private fun offerDownload(note: String) = start { download.showIdle(note) }

    /** The same call updates and repairs. */
    private fun install() = start {
        val address = download.address.text.toString().trim()
        preferences.edit().putString("address", address).apply()
        Pack.install(this, address, installed) { download.show(it) }
        chat()
    }

    private suspend fun chat() {
        if (!folder.isDirectory) return download.showIdle("Give the address of a pack.")
        Model.load(this, folder) { download.show(it) }.use { loaded ->
            model = loaded
            download.back.visibility = View.VISIBLE
            coroutineScope {
                val screen = ChatScreen(this@ChatActivity)
                val chat = Chat(loaded, screen, this).apply { open() }
                screen.menu.setOnClickListener { showMenu(it, chat) }
                show(screen)
                awaitCancellation()
            }
        }
    }

    private fun showMenu(anchor: View, chat: Chat) {
        val actions = mapOf(
            "New chat" to { chat.startAgain() },
            "Update the model" to { offerDownload("Only what has changed is downloaded.") },
            "Self-test" to { selfTest() },
        )
        val popup = PopupMenu(this, anchor)
        actions.keys.forEachIndexed { id, title -> popup.menu.add(0, id, id, title) }
        popup.setOnMenuItemClickListener { item ->
            actions.getValue("${item.title}")()
            true
        }
        popup.show()
    }

    private fun selfTest() = start {
        download.status.text = "Testing"
        val result = Model.selfTest(this, folder)
        val share = Intent(Intent.ACTION_SEND).setType("text/plain").putExtra(Intent.EXTRA_TEXT, result.page)
        AlertDialog.Builder(this)
            .setTitle(if (result.passed) "Passed" else "Failed")
            .setMessage(result.page)
            .setPositiveButton("Share") { _, _ -> startActivity(Intent.createChooser(share, null)) }
            .setNegativeButton("Close", null)
            .show()
            .findViewById<TextView>(android.R.id.message)?.typeface = Typeface.MONOSPACE
        chat()
    }

    private fun show(screen: View) {
        frame.removeAllViews()
        frame.addView(screen)
    }
}
