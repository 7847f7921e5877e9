package qnn.llama

/** How far a stage of [Pack.install] or [Model.load] has come, in bytes. */
data class Progress(val stage: Stage, val done: Long, val total: Long) {
    /** From 0 to 1. */
    val fraction: Float get() = if (total > 0) (done.toDouble() / total).toFloat() else 1f

    enum class Stage {
        /** Computing the checksums of files that are here. */
        CHECKING,

        /** Of all that this device needs. What it had already counts as done. */
        DOWNLOADING,

        /** Handing the graphs to the NPU or the CPU. */
        LOADING,
    }
}
