@file:Suppress("ktlint:standard:property-naming")

package android.os

/** Comes before Android's class on the class path, as that one asks a phone for its values. */
object Build {
    @JvmField var SOC_MODEL = "SM8650"

    @JvmField var MANUFACTURER = "Acme"

    @JvmField var MODEL = "One"

    object VERSION {
        @JvmField var SDK_INT = 31

        @JvmField var RELEASE = "12"
    }
}
