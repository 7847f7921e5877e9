package android.system

/** Comes before Android's class on the class path, as that one needs a phone's native library. */
object Os {
    val variables = mutableMapOf<String, String>()

    @JvmStatic fun getenv(name: String): String? = variables[name]

    @JvmStatic fun setenv(name: String, value: String, overwrite: Boolean) {
        if (overwrite || name !in variables) variables[name] = value
    }
}
