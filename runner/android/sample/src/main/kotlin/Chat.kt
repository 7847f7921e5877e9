package qnn.llama.sample

import android.util.AtomicFile
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.launch
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import kotlinx.serialization.Serializable
import qnn.llama.Bounds
import qnn.llama.FinishReason
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.Overflow
import qnn.llama.Piece
import qnn.llama.Priority
import qnn.llama.QnnLlamaException
import qnn.llama.Reply
import qnn.llama.Session
import qnn.llama.ToolResult
import java.io.File
import java.io.IOException

@Serializable
private class Topic(@Bounds(min = 3, max = 40) val topic: String)

/** One conversation on a [ChatScreen], which outlasts the app's process. It ends with [scope]. */
class Chat(private val model: Model, private val screen: ChatScreen, private val scope: CoroutineScope) {
    private val saved = AtomicFile(File(screen.context.noBackupFilesDir, "chat.session"))
    private val saving = Mutex()
    private lateinit var session: Session
    private var replying: Job? = null
    private var naming: Job? = null

    suspend fun open() {
        session = model.session(overflow = Overflow.SLIDE, tools = phoneTools(screen.context))
        try {
            session.countTokens("Hi")
        } catch (_: QnnLlamaException) {
            session.close() // this model's template has no place for tools
            session = model.session(overflow = Overflow.SLIDE)
        }
        showEmpty()
        showingErrors {
            withContext(Dispatchers.IO) { if (saved.baseFile.exists()) saved.openRead().use { session.restore(it) } }
        }
        val shown = session.messages().filter { it.role in setOf("user", "assistant") && it.content.isNotEmpty() }
        shown.forEach { screen.addBubble(it.content, isUsers = it.role == "user") }
        shown.firstOrNull()?.let { name(it.content) }
        screen.engine.text = model.engine.name
        screen.action.setOnClickListener { if (replying?.isActive == true) session.cancel() else send() }
    }

    fun startAgain() = scope.launch {
        listOfNotNull(replying, naming).forEach { it.cancelAndJoin() }
        naming = null
        session.reset()
        showEmpty()
        save()
    }

    private fun showEmpty() {
        screen.clear()
        screen.title.text = "New chat"
        screen.subtitle.text = "${model.name} · on this phone"
    }

    private fun send() {
        val message = screen.input.text.toString().trim().ifEmpty { return }
        screen.input.text.clear()
        screen.addBubble(message, isUsers = true)
        screen.action.text = "Stop"
        replying = scope.launch {
            try {
                showingErrors { answer(message) }
            } finally {
                screen.action.text = "Send"
            }
            scope.launch { save() }
        }
    }

    private suspend fun answer(message: String) {
        val used = session.countTokens(message)
        val bubble = screen.addBubble("…", isUsers = false)
        val text = StringBuilder()
        session.events(message, Options(temperature = 0.4, topP = 0.9)).collect { event ->
            when (event) {
                is Piece -> bubble.text = text.append(event.text).trim().ifEmpty { "…" }

                is ToolResult -> screen.addNote("${event.call.name}: ${event.output}")

                is Reply -> {
                    screen.addNote(describe(event))
                    val tokens = (used + event.tokens.size).coerceAtMost(model.contextLength)
                    screen.subtitle.text = "${model.name} · $tokens of ${model.contextLength} tokens"
                }
            }
        }
        name(message)
    }

    /** In the background, so that it never holds up a reply. */
    private fun name(firstMessage: String) {
        naming = naming ?: scope.launch {
            val request = "${firstMessage.take(200)}\n\nName the topic of that question in two or three words, as JSON."
            try {
                model.session(priority = Priority.BACKGROUND).use {
                    val (answer) = it.chatAs<Topic>(request, Options(temperature = 0.0), showSchema = false)
                    screen.title.text = answer.topic.replaceFirstChar(Char::uppercase)
                }
            } catch (_: QnnLlamaException) {
                screen.title.text = firstMessage
            }
        }
    }

    /** Any stream will do, so an app can encrypt it on its way. */
    private suspend fun save() = showingErrors {
        withContext(Dispatchers.IO) {
            saving.withLock {
                val output = saved.startWrite()
                runCatching { session.save(output) }.onFailure { saved.failWrite(output) }.getOrThrow()
                saved.finishWrite(output)
            }
        }
    }

    private suspend fun showingErrors(work: suspend () -> Unit) {
        try {
            work()
        } catch (error: QnnLlamaException) {
            screen.addNote(error.message)
        } catch (error: IOException) {
            screen.addNote("The saved chat can't be reached: ${error.message}")
        }
    }

    private fun describe(reply: Reply) = with(reply.stats) {
        listOfNotNull(
            reply.engine.name,
            "%.0f tokens/s".format((generatedTokens - 1) / decodeSeconds).takeIf { decodeCalls > 0 },
            "first token in %.2f s".format(prefillSeconds),
            "stopped".takeIf { reply.finishReason == FinishReason.CANCELLED },
        ).joinToString(" · ")
    }
}
