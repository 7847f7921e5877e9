package qnn.llama

/** Keeps tool calls out of a stream. Only a finished reply says what was a call, so what may be one waits for that. */
internal class CallFilter(private val send: (Piece) -> Unit) {
    private val text = StringBuilder()
    private var sent = 0
    private var isHolding = false

    fun push(piece: Piece) {
        text.append(piece.text)
        val opening = if (isHolding) sent else text.indexOfAny(OPENINGS, sent)
        isHolding = opening >= 0
        val start = text.trimStart().take(WORD.length)
        val end = if (WORD.startsWith(start)) sent else opening.takeIf { isHolding } ?: text.length
        val shown = piece.copy(text = text.substring(sent, end))
        sent = end
        if (shown.text.isNotEmpty() || shown.reasoning.isNotEmpty() || shown.logprobs.isNotEmpty()) send(shown)
    }

    fun finish(reply: Reply) {
        val shown = text.take(sent).trimStart()
        val rest = when {
            reply.toolCalls.isEmpty() -> reply.text.drop(sent)
            reply.content.startsWith(shown) -> reply.content.drop(shown.length)
            else -> ""
        }
        if (rest.isNotEmpty()) send(Piece(rest, "", emptyList()))
    }

    private companion object {
        /** Every format of docs/chat.md begins with one of these, but for one that begins a reply with [WORD]. */
        val OPENINGS = "<{[`".toCharArray()
        const val WORD = "functools"
    }
}
