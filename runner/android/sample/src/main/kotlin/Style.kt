package qnn.llama.sample

import android.content.Context
import android.content.res.ColorStateList
import android.graphics.Typeface
import android.graphics.drawable.GradientDrawable
import android.graphics.drawable.RippleDrawable
import android.view.View
import android.view.ViewGroup.LayoutParams.MATCH_PARENT
import android.view.ViewGroup.LayoutParams.WRAP_CONTENT
import android.widget.Button
import android.widget.EditText
import android.widget.LinearLayout
import android.widget.TextView

// The views are built in code, so that the app needs no library but qnn-llama. Their colours are the theme's.

val MEDIUM: Typeface = Typeface.create("sans-serif-medium", Typeface.NORMAL)

val Context.accent get() = colour(android.R.attr.colorAccent)
val Context.card get() = colour(android.R.attr.colorBackgroundFloating)
val Context.ink get() = colour(android.R.attr.textColorPrimary)
val Context.faintInk get() = colour(android.R.attr.textColorSecondary)

private fun Context.colour(attribute: Int) =
    obtainStyledAttributes(intArrayOf(attribute)).run { getColor(0, 0).also { recycle() } }

fun Context.dp(count: Int) = (count * resources.displayMetrics.density).toInt()

fun Context.rounded(colour: Int, radius: Int) = GradientDrawable().apply {
    setColor(colour)
    cornerRadius = dp(radius).toFloat()
}

fun Context.label(size: Int, colour: Int = ink, words: String = "") = TextView(this).apply {
    textSize = size.toFloat()
    setTextColor(colour)
    text = words
}

fun Context.button(words: String) = Button(this).apply {
    text = words
    isAllCaps = false
    textSize = 15f
    stateListAnimator = null
    setTextColor(card)
    background = RippleDrawable(ColorStateList.valueOf(card), rounded(accent, 24), null)
}

fun Context.field(prompt: String) = EditText(this).apply {
    hint = prompt
    textSize = 16f
    minHeight = dp(48)
    background = rounded(card, 24)
    pad(18, 12)
}

fun View.pad(horizontal: Int, vertical: Int) =
    with(context) { setPadding(dp(horizontal), dp(vertical), dp(horizontal), dp(vertical)) }

/** [width] and [height] are MATCH_PARENT, WRAP_CONTENT or pixels. The margins are in dp. */
fun LinearLayout.add(
    view: View,
    width: Int = MATCH_PARENT,
    height: Int = WRAP_CONTENT,
    weight: Float = 0f,
    top: Int = 0,
    start: Int = 0,
    side: Int = -1,
) = addView(
    view,
    LinearLayout.LayoutParams(width, height, weight).apply {
        topMargin = context.dp(top)
        marginStart = context.dp(start)
        gravity = side
    },
)
