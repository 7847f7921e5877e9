package qnn.llama

/** What [Model.selfTest] found. */
class SelfTest internal constructor(
    val passed: Boolean,
    /** For a bug report. It holds none of the user's text. */
    val page: String,
) {
    override fun toString() = page
}
