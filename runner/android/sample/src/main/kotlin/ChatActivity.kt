package qnn.llama.sample

import android.app.Activity
import android.app.AlertDialog
import android.content.Intent
import android.graphics.Typeface
import android.os.Bundle
import android.view.ViewGroup.LayoutParams.MATCH_PARENT
import android.view.ViewGroup.LayoutParams.WRAP_CONTENT
import android.widget.Button
import android.widget.EditText
import android.widget.LinearLayout
import android.widget.ScrollView
import android.widget.TextView
import kotlinx.coroutines.Job
import kotlinx.coroutines.MainScope
import kotlinx.coroutines.awaitCancellation
import kotlinx.coroutines.cancel
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.launch
import qnn.llama.FinishReason
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.Overflow
import qnn.llama.QnnLlamaException
import qnn.llama.Session
import qnn.llama.Stats
import java.io.File

/** Where `adb push` puts a pack, or several for different chips. */
private val PUSHED = File("/data/local/tmp/packs")

/** A chat on one screen. It builds its views in code, so that it needs no library but qnn-llama. */
class ChatActivity : Activity() {
    private val scope = MainScope()
    private val status by lazy { TextView(this) }
    private val transcript by lazy { TextView(this).apply { textSize = 16f } }
    private val scroller by lazy { ScrollView(this).apply { addView(transcript) } }
    private val input by lazy { EditText(this).apply { hint = "Message" } }
    private val button by lazy { Button(this).apply { text = "Send" } }
    private val testButton by lazy { Button(this).apply { text = "Self-test" } }
    private val packs by lazy { File(filesDir, "packs").takeIf { it.isDirectory } ?: PUSHED }
    private lateinit var chat: Job
    private var replying = false

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContentView(layout())
        testButton.setOnClickListener { selfTest() }
        chat = startChat()
    }

    override fun onDestroy() {
        scope.cancel()
        super.onDestroy()
    }

    private fun startChat(): Job {
        button.isEnabled = false
        status.text = "Loading from $packs"
        transcript.text = ""
        return launchShowingErrors {
            Model.load(this, packs).use { model ->
                val session = model.session(overflow = Overflow.SLIDE)
                status.text = "%s on %s, loaded in %.1f s".format(model.name, model.soc, model.loadSeconds)
                button.setOnClickListener { if (replying) session.cancel() else send(session) }
                button.isEnabled = true
                awaitCancellation() // upon which `use` closes the model
            }
        }
    }

    private fun selfTest() = scope.launch {
        button.isEnabled = false
        testButton.isEnabled = false
        chat.cancelAndJoin() // the test loads the model itself
        status.text = "Testing"
        val result = Model.selfTest(this@ChatActivity, packs)
        val share = Intent(Intent.ACTION_SEND).setType("text/plain").putExtra(Intent.EXTRA_TEXT, result.page)
        AlertDialog.Builder(this@ChatActivity)
            .setTitle(if (result.passed) "Passed" else "Failed")
            .setMessage(result.page)
            .setPositiveButton("Share") { _, _ -> startActivity(Intent.createChooser(share, null)) }
            .setNegativeButton("Close", null)
            .show()
            .findViewById<TextView>(android.R.id.message)?.typeface = Typeface.MONOSPACE
        testButton.isEnabled = true
        chat = startChat()
    }

    private fun send(session: Session) = launchShowingErrors {
        val message = input.text.toString().ifBlank { return@launchShowingErrors }
        input.text.clear()
        show("> $message\n\n")
        setReplying(true)
        try {
            val reply = session.chat(message, Options(temperature = 0.7, topP = 0.9)) { show(it.text) }
            status.text = describe(reply.stats) + if (reply.finishReason == FinishReason.CANCELLED) ". Stopped" else ""
        } finally {
            show("\n\n")
            setReplying(false)
        }
    }

    private fun launchShowingErrors(block: suspend () -> Unit) = scope.launch {
        try {
            block()
        } catch (error: QnnLlamaException) {
            status.text = error.message
        }
    }

    private fun setReplying(now: Boolean) {
        replying = now
        button.text = if (now) "Stop" else "Send"
    }

    private fun show(text: String) {
        transcript.append(text)
        scroller.post { scroller.scrollTo(0, transcript.bottom) }
    }

    private fun describe(stats: Stats): String {
        val first = "First token in %.2f s".format(stats.prefillSeconds)
        if (stats.decodeCalls == 0) return first
        return "$first, then %.1f tokens/s".format((stats.generatedTokens - 1) / stats.decodeSeconds)
    }

    private fun layout() = LinearLayout(this).apply {
        val margin = (12 * resources.displayMetrics.density).toInt()
        val row = LinearLayout(context).apply {
            addView(input, LinearLayout.LayoutParams(0, WRAP_CONTENT, 1f))
            addView(button)
            addView(testButton)
        }
        for (view in listOf(status, transcript, row)) view.setPadding(margin, margin, margin, margin)
        orientation = LinearLayout.VERTICAL
        fitsSystemWindows = true
        addView(status)
        addView(scroller, LinearLayout.LayoutParams(MATCH_PARENT, 0, 1f))
        addView(row)
    }
}
