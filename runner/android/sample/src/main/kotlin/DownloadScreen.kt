package qnn.llama.sample

import android.content.Context
import android.text.InputType
import android.text.format.Formatter.formatShortFileSize
import android.view.Gravity
import android.widget.LinearLayout
import android.widget.ProgressBar
import qnn.llama.Progress

/** Asks where the model is, and shows it being installed and loaded. */
class DownloadScreen(context: Context) : LinearLayout(context) {
    val device = context.label(16, context.faintInk)
    val address = context.field("https://example.com/my-pack").apply {
        inputType = InputType.TYPE_CLASS_TEXT or InputType.TYPE_TEXT_VARIATION_URI
    }
    val action = context.button("Download")
    val status = context.label(14, context.faintInk).apply { tag = "status" }
    val back = context.label(14, context.accent, "Back to the chat").apply { pad(16, 14) }
    val selfTest = context.label(14, context.accent, "Self-test").apply { pad(16, 14) }
    private val bar = ProgressBar(context, null, android.R.attr.progressBarStyleHorizontal).apply { max = 1000 }

    init {
        orientation = VERTICAL
        gravity = Gravity.CENTER_VERTICAL
        pad(28, 28)
        add(context.label(30, words = "A model that lives on your phone").apply { typeface = MEDIUM })
        add(device, top = 12)
        add(address, top = 32)
        add(action, height = context.dp(48), top = 12)
        add(bar, top = 24)
        add(status, top = 4)
        for (link in listOf(back, selfTest)) add(link, LayoutParams.WRAP_CONTENT, side = Gravity.CENTER_HORIZONTAL)
        back.visibility = GONE
    }

    fun showIdle(note: String) {
        showControls("Download", isBusy = false)
        status.text = note
    }

    fun showBusy() {
        showControls("Pause", isBusy = true)
        bar.isIndeterminate = true
        status.text = ""
    }

    fun show(progress: Progress) {
        val (done, total) = listOf(progress.done, progress.total).map { formatShortFileSize(context, it) }
        bar.isIndeterminate = false
        bar.progress = (progress.fraction * bar.max).toInt()
        status.text = "${progress.stage.name.lowercase().replaceFirstChar(Char::uppercase)} · $done of $total"
    }

    private fun showControls(words: String, isBusy: Boolean) {
        action.text = words
        address.isEnabled = !isBusy
        bar.visibility = if (isBusy) VISIBLE else INVISIBLE
    }
}
