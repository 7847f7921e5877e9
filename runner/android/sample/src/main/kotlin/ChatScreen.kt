package qnn.llama.sample

import android.content.Context
import android.text.InputType
import android.text.TextUtils
import android.view.Gravity
import android.view.ViewGroup.LayoutParams.WRAP_CONTENT
import android.widget.LinearLayout
import android.widget.ScrollView
import android.widget.TextView

/** A header, the conversation's bubbles, and a field for the next message. */
class ChatScreen(context: Context) : LinearLayout(context) {
    val title = line(20, context.ink).apply { typeface = MEDIUM }
    val subtitle = line(13, context.faintInk).apply { tag = "subtitle" }
    val engine = context.label(12, context.accent).apply {
        typeface = MEDIUM
        background = context.rounded(context.accent and 0x22FFFFFF, 12)
        pad(10, 4)
    }
    val menu = context.label(22, words = "⋮").apply {
        contentDescription = "More"
        gravity = Gravity.CENTER
    }
    val input = context.field("Message").apply {
        inputType = inputType or InputType.TYPE_TEXT_FLAG_CAP_SENTENCES
        maxLines = 5
    }
    val action = context.button("Send")
    private val bubbles = column().apply { pad(14, 4) }
    private val scroller = ScrollView(context).apply { addView(bubbles) }

    init {
        val names = column().apply { listOf(title, subtitle).forEach { add(it) } }
        val header = LinearLayout(context).apply {
            gravity = Gravity.CENTER_VERTICAL
            add(names, 0, weight = 1f, start = 18)
            add(engine, WRAP_CONTENT, start = 8)
            add(menu, context.dp(48), context.dp(48))
            pad(0, 12)
        }
        val composer = LinearLayout(context).apply {
            isBaselineAligned = false
            add(input, 0, weight = 1f)
            add(action, context.dp(76), context.dp(48), start = 8, side = Gravity.BOTTOM)
            pad(14, 12)
        }
        orientation = VERTICAL
        add(header)
        add(scroller, height = 0, weight = 1f)
        add(composer)
        bubbles.addOnLayoutChangeListener { _, _, _, _, bottom, _, _, _, _ -> scroller.scrollTo(0, bottom) }
    }

    fun addBubble(words: String, isUsers: Boolean): TextView {
        val bubble = context.label(16, if (isUsers) context.card else context.ink, words).apply {
            tag = "bubble"
            maxWidth = resources.displayMetrics.widthPixels * 4 / 5
            background = context.rounded(if (isUsers) context.accent else context.card, 20)
            setLineSpacing(0f, 1.12f)
            setTextIsSelectable(true)
            pad(16, 11)
        }
        bubbles.add(bubble, WRAP_CONTENT, top = 12, side = if (isUsers) Gravity.END else Gravity.START)
        return bubble
    }

    /** Small print under the last bubble. */
    fun addNote(words: String) =
        bubbles.add(context.label(12, context.faintInk, words).apply { tag = "note" }, top = 5, start = 14)

    fun clear() = bubbles.removeAllViews()

    private fun column() = LinearLayout(context).apply { orientation = VERTICAL }

    private fun line(size: Int, colour: Int) = context.label(size, colour).apply {
        maxLines = 1
        ellipsize = TextUtils.TruncateAt.END
    }
}
