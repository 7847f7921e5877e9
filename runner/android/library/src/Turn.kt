package qnn.llama

import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.Job
import kotlinx.coroutines.NonCancellable
import kotlinx.coroutines.async
import kotlinx.coroutines.coroutineScope
import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.withContext
import kotlinx.serialization.json.JsonObject
import kotlin.coroutines.AbstractCoroutineContextElement
import kotlin.coroutines.CoroutineContext

/** What a reply follows. */
internal sealed interface Prompt {
    class Next(val message: String, val images: List<PlatformImage>) : Prompt

    class Whole(val messages: List<Message>) : Prompt

    class Plain(val text: String) : Prompt

    /** The runtime's own messages as they are, and the tools' results after them. */
    class Results(val earlier: List<JsonObject>, val results: List<ToolResult>) : Prompt
}

/** One answer, while it has its session to itself: the model writes, the tools that it calls run, and it goes on. */
internal class Turn(
    private val session: Handle,
    private val tools: Map<String, Tool>,
    private val options: Options,
    private val schema: JsonObject?,
    private val send: (ChatEvent) -> Unit,
) {
    private val results = mutableListOf<ToolResult>()

    @Volatile private var cancelled = false

    @Volatile private var runningTool: Job? = null

    init {
        if (tools.isNotEmpty() && options.tools.isNotEmpty()) {
            refuse("The session has tools of its own. Leave out Options.tools, or open a session without tools.")
        }
        if (options.maxToolRounds < 0) refuse("maxToolRounds can't be ${options.maxToolRounds}. Give 0 or more.")
    }

    fun cancel() {
        cancelled = true
        runningTool?.cancel()
        session.signal("cancel")
    }

    suspend fun countTokens(prompt: Prompt) = withContext(Native.threads) {
        session.using { Native.call("count_tokens", request(prompt, round = 0)).int("count") }
    }

    suspend fun answer(prompt: Prompt): Reply =
        if (hasTools(prompt)) allOrNothing { answerWithTools(prompt) } else Reply(generate(prompt, 0, send))

    /** If `work` fails, the conversation is put back as it was. A cancelled turn stays, as it does with no tools. */
    suspend fun <T> allOrNothing(work: suspend () -> T): T {
        val before = session.await("state", session.id)
        try {
            return work()
        } catch (error: Throwable) {
            // A tool's own timeout is a CancellationException too, so the coroutine's state decides.
            currentCoroutineContext().ensureActive()
            runCatching { session.await("set_state", jsonOf("session" to session.id, "state" to before)) }
                .onFailure(error::addSuppressed)
            throw error
        }
    }

    private fun hasTools(prompt: Prompt) = tools.isNotEmpty() && prompt !is Prompt.Plain

    private suspend fun answerWithTools(first: Prompt): Reply {
        var (prompt, round) = first to 0
        try {
            while (true) {
                val filter = CallFilter(send)
                val written = generate(prompt, round, filter::push)
                val reply = Reply(written, results.toList()).also(filter::finish)
                if (reply.toolCalls.isEmpty()) return reply
                val stops = reply.finishReason == FinishReason.CANCELLED || round++ == options.maxToolRounds
                val answers = if (stops) null else run(reply.toolCalls)
                if (answers == null) {
                    dropUnansweredCalls()
                    val reason = "cancelled".takeIf { cancelled }
                    return Reply(written.with("finish_reason" to reason), results.toList())
                }
                prompt = Prompt.Results(messages(), answers)
            }
        } catch (stopped: CancellationException) {
            withContext(NonCancellable) { runCatching { dropUnansweredCalls() } }
            throw stopped
        }
    }

    /** One after the other, as a call may depend on the effect of the one before. Null after [cancel]. */
    private suspend fun run(calls: List<ToolCall>): List<ToolResult>? = calls.map { call ->
        val outer = currentCoroutineContext()[InsideTools]?.sessions.orEmpty()
        val output = coroutineScope {
            val work = async(InsideTools(outer + session)) { if (cancelled) null else tools.getValue(call.name)(call) }
            runningTool = work
            if (cancelled) work.cancel()
            try {
                work.await()
            } catch (stopped: CancellationException) {
                if (cancelled) null else throw stopped
            }
        }
        ToolResult(call, output ?: return null).also(results::add).also(send)
    }

    private suspend fun messages() = session.await("state", session.id).objects("messages")

    /** Some templates refuse a conversation that goes on after a call with no result. */
    private suspend fun dropUnansweredCalls() {
        if (!session.isOpen) return
        val messages = messages()
        val last = messages.lastOrNull()?.takeIf { "tool_calls" in it } ?: return
        val kept = messages.dropLast(1) + JsonObject(last - "tool_calls")
        session.await("set_messages", jsonOf("session" to session.id, "messages" to kept))
    }

    /** Returns only when the runtime has, even if it is cancelled, so the next call finds the session free. */
    private suspend fun generate(prompt: Prompt, round: Int, onPiece: (Piece) -> Unit): JsonObject {
        session.signal("begin")
        if (cancelled) session.signal("cancel")
        val listener = Listener { piece ->
            onPiece(Piece(piece))
            null
        }
        return withContext(Native.threads) {
            val reply = async { session.using { Native.call("generate", request(prompt, round), listener) } }
            try {
                reply.await()
            } catch (stopped: CancellationException) {
                session.signal("cancel")
                throw stopped
            }
        }
    }

    /** Blocks while it hands the prompt's images to the runtime. */
    private fun request(prompt: Prompt, round: Int): JsonObject {
        val content = when (prompt) {
            is Prompt.Next -> "message" to prompt.message
            is Prompt.Plain -> "text" to prompt.text
            is Prompt.Whole -> "messages" to prompt.messages.map { it.toJson(session.id) }
            is Prompt.Results -> "messages" to prompt.earlier + prompt.results.map { it.message.toJson(session.id) }
        }
        val images = (prompt as? Prompt.Next)?.images?.map { Image(it).idIn(session.id) }
        var given = options.toJson().with("images" to images, "json_schema" to schema)
        if (hasTools(prompt)) {
            // A call that stayed required would be made for ever.
            val choice = if (round == options.maxToolRounds) "none" else options.toolChoice.takeIf { round == 0 }
            given = given.with(
                "tools" to tools.values.map { it.json },
                "tool_choice" to (choice ?: "auto"),
                "continue_final_message" to (options.continueFinalMessage && round == 0),
            )
        }
        return jsonOf("session" to session.id, "prompt" to jsonOf(content), "options" to given)
    }

    /** The sessions that are waiting for the coroutine that has this. */
    private class InsideTools(val sessions: Set<Handle>) : AbstractCoroutineContextElement(InsideTools) {
        companion object : CoroutineContext.Key<InsideTools>
    }

    companion object {
        suspend fun refuseInsideTool(session: Handle) {
            if (session in currentCoroutineContext()[InsideTools]?.sessions.orEmpty()) {
                refuse("A tool can't use the session that is waiting for it. Open another session for the tool.")
            }
        }
    }
}
