package qnn.llama.sample

import android.content.Context
import android.os.BatteryManager
import kotlinx.serialization.Serializable
import qnn.llama.Description
import qnn.llama.tool
import java.time.DateTimeException
import java.time.ZoneId
import java.time.ZonedDateTime
import java.time.format.DateTimeFormatter

@Serializable
private class Place(@Description("A time zone such as Europe/Oslo. By default the user's own") val zone: String? = null)

/** What the model may ask the phone. */
fun phoneTools(context: Context) = listOf(
    tool<Place>("get_time", "Gives the date and the time.") { place ->
        try {
            val zone = place.zone?.let(ZoneId::of) ?: ZoneId.systemDefault()
            ZonedDateTime.now(zone).format(DateTimeFormatter.RFC_1123_DATE_TIME)
        } catch (_: DateTimeException) {
            "There is no time zone ${place.zone}." // the model reads this, and can try another
        }
    },
    tool<Unit>("get_battery", "Gives the charge of the phone's battery.") {
        val battery = context.getSystemService(BatteryManager::class.java)
        "${battery.getIntProperty(BatteryManager.BATTERY_PROPERTY_CAPACITY)}%"
    },
)
