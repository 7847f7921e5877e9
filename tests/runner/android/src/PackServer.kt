package tests

import java.io.File
import java.io.IOException
import java.net.InetAddress
import java.net.ServerSocket
import java.net.Socket
import java.net.URLDecoder
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.CopyOnWriteArrayList
import kotlin.concurrent.thread

/** Serves a folder on the loopback address, as badly as a test wants. */
class PackServer(@Volatile var folder: File) : AutoCloseable {
    data class Request(val path: String, val query: String, val headers: Map<String, String>) {
        val start = headers["range"]?.removePrefix("bytes=")?.removeSuffix("-")?.toInt() ?: 0
    }

    /** After [limit] bytes of the body it hangs up or, if it [stalls], waits for the client to. */
    data class Response(
        val status: Int,
        val headers: Map<String, String> = emptyMap(),
        val body: ByteArray = ByteArray(0),
        val limit: Int = Int.MAX_VALUE,
        val stalls: Boolean = false,
    )

    private val socket = ServerSocket(0, 50, InetAddress.getByName("127.0.0.1"))
    val url = "http://127.0.0.1:${socket.localPort}"
    val requests = CopyOnWriteArrayList<Request>()

    /** The bytes of each file's bodies. */
    val sent = ConcurrentHashMap<String, Long>()

    @Volatile var respond: (Request) -> Response = ::honestly

    init {
        thread(isDaemon = true) {
            while (true) runCatching(socket::accept).getOrNull()?.let { thread(isDaemon = true) { serve(it) } } ?: break
        }
    }

    fun honestly(request: Request): Response {
        val bytes = File(folder, request.path).takeIf(File::isFile)?.readBytes() ?: return Response(404)
        if (request.start == 0) return Response(200, body = bytes)
        if (request.start >= bytes.size) return Response(416)
        val range = "bytes ${request.start}-${bytes.size - 1}/${bytes.size}"
        return Response(206, mapOf("Content-Range" to range), bytes.copyOfRange(request.start, bytes.size))
    }

    /** Answers the others honestly. */
    fun spoil(path: String, change: (Response) -> Response) {
        respond = { request -> honestly(request).let { if (request.path == path) change(it) else it } }
    }

    fun reset() {
        respond = ::honestly
        requests.clear()
        sent.clear()
    }

    override fun close() = socket.close()

    private fun serve(client: Socket) = try {
        client.use { exchange(it) }
    } catch (_: IOException) {
        // The client hung up.
    }

    private fun exchange(client: Socket) {
        val input = client.getInputStream().bufferedReader()
        val lines = generateSequence(input::readLine).takeWhile(String::isNotEmpty).toList().ifEmpty { return }
        val target = lines[0].split(' ')[1].drop(1)
        val headers = lines.drop(1).associate { it.substringBefore(':').lowercase() to it.substringAfter(": ") }
        val path = URLDecoder.decode(target.substringBefore('?'), "UTF-8")
        val response = respond(Request(path, target.substringAfter('?', ""), headers).also(requests::add))
        val fields = mapOf("Content-Length" to "${response.body.size}", "Connection" to "close") + response.headers
        val head = fields.entries.joinToString("", "HTTP/1.1 ${response.status} Status\r\n", "\r\n") { (name, value) ->
            "$name: $value\r\n"
        }
        val count = minOf(response.limit, response.body.size)
        if (count > 0) sent.merge(path, count.toLong(), Long::plus)
        client.getOutputStream().write(head.toByteArray() + response.body.copyOf(count))
        if (response.stalls) input.read()
    }
}
