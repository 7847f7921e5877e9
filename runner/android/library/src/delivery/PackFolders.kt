package qnn.llama

import java.io.File

/** An app's folders as the runtime reads them. Until it is closed, no update deletes an installed pack among them. */
internal class PackFolders(private val given: List<File>) : AutoCloseable {
    private val leases = given.map { Store(it).leaseCurrent() }

    /** Each installed pack's current version, in place of the folder that holds it. */
    val folders = given.zip(leases) { folder, lease -> lease?.folder ?: folder }

    /** The folders that hold those, where an app may have put adapters of its own. */
    val extras = given.filterIndexed { index, _ -> leases[index] != null }

    fun asGiven(folder: File) = given.getOrElse(folders.indexOf(folder)) { folder }

    override fun close() = leases.forEach { it?.close() }
}
