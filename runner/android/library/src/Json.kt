package qnn.llama

import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonPrimitive
import kotlinx.serialization.json.jsonObject
import kotlinx.serialization.json.jsonPrimitive
import org.json.JSONArray
import org.json.JSONObject
import java.io.File

// Requests aren't built with org.json. On a desktop it loses the order of keys, which a model reads and writes.

/** An object of the fields that aren't null. */
internal fun jsonOf(vararg fields: Pair<String, Any?>) =
    JsonObject(fields.filter { it.second != null }.associate { (name, value) -> name to toJson(name, value) })

private fun toJson(name: String, value: Any?): JsonElement = when (value) {
    null, JSONObject.NULL -> JsonNull
    is JsonElement -> value
    is JSONObject, is JSONArray -> Json.parseToJsonElement(value.toString())
    is String -> JsonPrimitive(value)
    is Boolean -> JsonPrimitive(value)
    is Number -> JsonPrimitive(value.takeIf { it.toDouble().isFinite() } ?: refuse(notFinite(name, value)))
    is File -> JsonPrimitive(value.path)
    is Enum<*> -> JsonPrimitive(value.name.lowercase())
    is Collection<*> -> JsonArray(value.map { toJson(name, it) })
    is Map<*, *> -> JsonObject(value.entries.associate { (key, item) -> "$key" to toJson(name, item) })
    else -> refuse("$name can't hold a ${value.javaClass.simpleName}. Give text, numbers, booleans, lists or maps.")
}

private fun notFinite(name: String, value: Number) = "$name can't be $value. Give a finite number."

internal fun parseObject(bytes: ByteArray) = Json.parseToJsonElement(bytes.decodeToString()).jsonObject

/** With these fields in place of its own. Null ones change nothing. */
internal fun JsonObject.with(vararg fields: Pair<String, Any?>) = JsonObject(this + jsonOf(*fields))

internal fun JsonObject.stringOrNull(name: String) = (get(name) as? JsonPrimitive)?.takeUnless {
    it is JsonNull
}?.content

internal fun JsonObject.string(name: String) = getValue(name).jsonPrimitive.content

internal fun JsonObject.int(name: String) = string(name).toInt()

internal fun JsonObject.long(name: String) = string(name).toLong()

internal fun JsonObject.double(name: String) = string(name).toDouble()

internal fun JsonObject.boolean(name: String) = string(name).toBooleanStrict()

internal fun JsonObject.child(name: String) = getValue(name).jsonObject

internal inline fun <reified T : Enum<T>> JsonObject.enum(name: String) = enumValueOf<T>(string(name).uppercase())

/** Empty if the array is absent or null. */
private fun JsonObject.list(name: String): List<JsonElement> = get(name) as? JsonArray ?: emptyList()

internal fun JsonObject.strings(name: String) = list(name).map { it.jsonPrimitive.content }

internal fun JsonObject.ints(name: String) = strings(name).map(String::toInt)

internal fun JsonObject.objects(name: String) = list(name).map { it.jsonObject }
