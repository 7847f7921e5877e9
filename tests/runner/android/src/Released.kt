package tests

import android.content.Context
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.withContext
import qnn.llama.Message
import qnn.llama.Model
import qnn.llama.Options
import qnn.llama.Pack
import qnn.llama.Reply
import qnn.llama.Session
import qnn.llama.ToolCall
import java.io.File
import java.net.URL

// The examples of release 0.2.0, which apps have copied. They must keep working as they are.

suspend fun ask(context: Context, show: (String) -> Unit) {
    Model.load(context, File(context.filesDir, "pack")).use { model ->
        val session = model.session(system = "Be brief.")
        val options = Options(maxNewTokens = 40)
        session.stream("Why is the sky blue?", options).collect { show(it) }
        val reply = session.chat("And at sunset?", options)
        show(reply.text)
        session.save(File(context.filesDir, "sky.session"))
    }
}

suspend fun download(packUrl: String, folder: File) = withContext(Dispatchers.IO) {
    fun fetch(path: String) {
        val file = File(folder, path).apply { parentFile?.mkdirs() }
        URL("$packUrl/$path").openStream().use { from -> file.outputStream().use(from::copyTo) }
    }
    listOf("pack.json", "pack.sha256").forEach(::fetch)
    Pack.find(folder).missing.keys.forEach(::fetch)
}

suspend fun answerWithTools(session: Session, question: String, options: Options, run: (ToolCall) -> String): Reply {
    val reply = session.chat(question, options)
    val results = reply.toolCalls.map { Message("tool", run(it), toolCallId = it.id, name = it.name) }
    return if (results.isEmpty()) reply else session.chat(session.messages() + results, options)
}
