package qnn.llama

import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.delay
import kotlinx.coroutines.launch
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import java.io.IOException
import java.net.HttpURLConnection
import java.net.MalformedURLException
import java.net.URL
import java.net.URLEncoder
import java.net.UnknownServiceException
import java.util.concurrent.atomic.AtomicReference

/** The folder of a pack on a web server. */
internal class Server(url: String, val options: DownloadOptions) {
    private val base = runCatching { URL(url) }.getOrNull()?.takeIf { isWeb(it) && it.userInfo == null }
        ?: refuse("That is no URL of a pack. Give https://HOST/FOLDER, and any password as a header.")
    private val folder = "${base.protocol}://${base.authority}${base.path.removeSuffix("/pack.json").trimEnd('/')}"

    /** The server's file hasn't the size that it should. */
    class WrongSize : Exception()

    /** A failure that may pass. */
    private class Interruption(message: String, val status: Int? = null, val waitSeconds: Long = 0) :
        IOException(message)

    /** For messages. It lacks the query, which may be a secret. */
    fun nameOf(path: String) = "$folder/$path"

    /**
     * Gives `take` a file's bytes from `start` on, each once, however often the connection is cut.
     *
     * @param sizes Those that the whole file may have. No byte beyond the last is read.
     */
    suspend fun read(path: String, start: Long, sizes: LongRange, take: (ByteArray) -> Unit) {
        var (position, failures) = start to 0
        while (true) {
            val before = position
            val failure = attempt(path, position, sizes) {
                take(it)
                position += it.size
            } ?: return
            if (position == sizes.last) return
            failures = if (position > before) 0 else failures + 1
            val refusal = failure as? Interruption
            // Android forbids plain HTTP with an UnknownServiceException.
            if (failures > options.retries || failure is UnknownServiceException) {
                val reason = refusal?.message ?: "$failure".replace("?${base.query}", "")
                val message = "${nameOf(path)} couldn't be fetched: $reason. Check the network, and install again."
                throw QnnLlamaException(Kind.NETWORK, message, failure, httpStatus = refusal?.status)
            }
            val backOff = if (failures == 0) 0 else 250L shl failures.coerceAtMost(7)
            delay(maxOf(backOff, 1000 * (refusal?.waitSeconds ?: 0)))
        }
    }

    /** Returns what cut it short. A read can't be interrupted, so another thread reads, and a cancel leaves it. */
    private suspend fun attempt(path: String, start: Long, sizes: LongRange, take: (ByteArray) -> Unit): IOException? {
        val (parts, open) = Channel<ByteArray>(16) to AtomicReference<HttpURLConnection>()
        val reader = Native.background.launch {
            val failure = runCatching { receive(connect(path, start, open), start, sizes, parts) }.exceptionOrNull()
            if (failure != null) open.get()?.disconnect()
            parts.close(failure)
        }
        try {
            while (true) {
                val part = parts.receiveCatching()
                if (part.isClosed) return part.exceptionOrNull()?.let { it as? IOException ?: throw it }
                take(part.getOrThrow())
            }
        } catch (error: Throwable) {
            reader.cancel()
            Native.background.launch { open.get()?.disconnect() }
            throw error
        }
    }

    /** It follows redirects itself, as HttpURLConnection would send the headers along. */
    private fun connect(path: String, start: Long, open: AtomicReference<HttpURLConnection>): HttpURLConnection {
        val encoded = path.split('/').joinToString("/") { URLEncoder.encode(it, "UTF-8").replace("+", "%20") }
        var url = URL("$folder/$encoded${base.query?.let { "?$it" }.orEmpty()}")
        repeat(MAX_REDIRECTS) {
            val connection = request(url, start).also(open::set)
            val status = try {
                connection.responseCode
            } catch (_: SecurityException) {
                refuse("The app may not use the network. Declare android.permission.INTERNET in its manifest.")
            }
            if (status == 200 || status == 206) return connection
            val location = connection.getHeaderField("Location")?.takeIf { status in REDIRECTS }
            val wait = connection.getHeaderField("Retry-After")?.toLongOrNull()?.coerceIn(0, 60) ?: 0
            connection.disconnect()
            url = redirected(path, url, location ?: throw failure(path, status, wait))
        }
        throw refused(path, "redirects over $MAX_REDIRECTS times. Check the URL")
    }

    private fun request(url: URL, start: Long) = (url.openConnection() as HttpURLConnection).apply {
        instanceFollowRedirects = false
        useCaches = false
        connectTimeout = TIMEOUT_MILLISECONDS
        readTimeout = TIMEOUT_MILLISECONDS
        if (origin(url) == origin(base)) options.headers.forEach(::setRequestProperty)
        setRequestProperty("Accept-Encoding", "identity") // or a range would count compressed bytes
        if (start > 0) setRequestProperty("Range", "bytes=$start-")
    }

    private fun redirected(path: String, from: URL, location: String): URL {
        val target = try {
            URL(from, location)
        } catch (_: MalformedURLException) {
            null
        }
        return target?.takeIf { isWeb(it) && (it.protocol == "https" || from.protocol == "http") }
            ?: throw refused(path, "redirects to an address that isn't HTTPS. Correct the server")
    }

    private fun failure(path: String, status: Int, waitSeconds: Long) = when (status) {
        404, 410 -> {
            val message = "The server has no ${nameOf(path)}. Check the URL, and upload the whole pack."
            QnnLlamaException(Kind.MISSING, message, paths = listOf(File(path)), httpStatus = status)
        }

        416 -> WrongSize()

        -1, 408, 429, in 500..599 -> Interruption("the server answered $status", status, waitSeconds)

        else -> refused(path, "was refused with status $status. Check the URL and the headers", status)
    }

    private fun refused(path: String, problem: String, status: Int? = null) =
        QnnLlamaException(Kind.NETWORK, "${nameOf(path)} $problem.", httpStatus = status)

    private suspend fun receive(from: HttpURLConnection, start: Long, sizes: LongRange, parts: Channel<ByteArray>) {
        // A server that ignores Range sends the file from its start.
        var (position, size) = 0L to from.getHeaderField("Content-Length")?.toLongOrNull()
        if (from.responseCode == 206) {
            val range = CONTENT_RANGE.find(from.getHeaderField("Content-Range").orEmpty())?.groupValues
            position = range?.get(1)?.toLong()?.takeIf { it <= start } ?: throw Interruption("it sent another range")
            size = range[2].toLongOrNull()
        }
        if (size != null && size !in sizes) throw WrongSize()
        val buffer = ByteArray(PART_BYTES)
        from.inputStream.use { input ->
            while (true) {
                val count = input.read(buffer).takeIf { it >= 0 } ?: break
                if (position + count > sizes.last) throw WrongSize()
                val known = (start - position).coerceIn(0, count.toLong()).toInt()
                if (known < count) parts.send(buffer.copyOfRange(known, count))
                position += count
            }
        }
        if (position < (size ?: sizes.first)) throw Interruption("the connection was cut")
    }

    private companion object {
        const val MAX_REDIRECTS = 10
        const val TIMEOUT_MILLISECONDS = 30_000
        const val PART_BYTES = 1 shl 16
        val REDIRECTS = setOf(301, 302, 303, 307, 308)
        val CONTENT_RANGE = Regex("""bytes (\d{1,18})-\d+/(\d+|\*)""")

        fun isWeb(url: URL) = url.protocol in setOf("http", "https") && url.host.isNotEmpty() && url.port <= 0xFFFF

        fun origin(url: URL) = Triple(
            url.protocol,
            url.host.lowercase(),
            url.port.takeIf {
                it >= 0
            } ?: url.defaultPort,
        )
    }
}
