@file:OptIn(ExperimentalSerializationApi::class)

package qnn.llama

import kotlinx.serialization.ExperimentalSerializationApi
import kotlinx.serialization.descriptors.PolymorphicKind
import kotlinx.serialization.descriptors.PrimitiveKind
import kotlinx.serialization.descriptors.SerialDescriptor
import kotlinx.serialization.descriptors.SerialKind
import kotlinx.serialization.descriptors.StructureKind
import kotlinx.serialization.descriptors.elementDescriptors
import kotlinx.serialization.descriptors.elementNames
import kotlinx.serialization.descriptors.nonNullOriginal
import kotlinx.serialization.json.JsonClassDiscriminator
import kotlinx.serialization.json.JsonObject

/** The JSON schema of what kotlinx.serialization's default `Json` reads as a type. */
internal class Schema private constructor(private val hasTypesRanges: Boolean) {
    /** The classes that are being described, outermost first. One that meets itself gets a name in `$defs`. */
    private val open = mutableListOf<SerialDescriptor>()
    private val names = mutableMapOf<SerialDescriptor, String>()
    private val definitions = mutableMapOf<String, JsonObject>()

    private fun whole(type: SerialDescriptor) =
        of(type, null, type.serialName).with("\$defs" to definitions.ifEmpty { null })

    /** `path` names the place in an error. */
    private fun of(type: SerialDescriptor, bounds: Bounds?, path: String): JsonObject {
        if (type.isNullable) {
            return jsonOf("anyOf" to listOf(of(type.nonNullOriginal, bounds, path), jsonOf("type" to "null")))
        }
        if (type.serialName.startsWith("kotlinx.serialization.json.")) unfit(path, "is free JSON", "Use a class")
        INTEGERS[type.serialName]?.let { return integer(it, bounds, path) }
        if (type.isInline) return of(type.getElementDescriptor(0), bounds ?: type.getElementAnnotations(0).one(), path)
        return when (type.kind) {
            PrimitiveKind.BYTE -> integer(INTEGERS.getValue("kotlin.Byte"), bounds, path)
            PrimitiveKind.SHORT -> integer(INTEGERS.getValue("kotlin.Short"), bounds, path)
            PrimitiveKind.INT -> integer(INTEGERS.getValue("kotlin.Int"), bounds, path)
            PrimitiveKind.LONG -> integer(INTEGERS.getValue("kotlin.Long"), bounds, path)
            PrimitiveKind.FLOAT, PrimitiveKind.DOUBLE -> bounded("number", "imum", bounds, path)
            PrimitiveKind.STRING -> bounded("string", "Length", bounds, path)
            StructureKind.LIST -> bounded("array", "Items", bounds, path).with("items" to item(type, 0, path))
            else -> if (bounds == null) unbounded(type, path) else unfit(path, "takes no @Bounds", "Leave them out")
        }
    }

    private fun unbounded(type: SerialDescriptor, path: String) = when (type.kind) {
        PrimitiveKind.BOOLEAN -> jsonOf("type" to "boolean")
        SerialKind.ENUM -> enum(type)
        StructureKind.MAP -> map(type, path)
        StructureKind.CLASS, StructureKind.OBJECT -> recursive(type, path) { record(type, path) }
        PolymorphicKind.SEALED -> recursive(type, path) { union(type, path) }
        PrimitiveKind.CHAR -> unfit(path, "is a Char, which holds only some characters", "Use a String")
        else -> unfit(path, "has a class that is known only at run time", "Use a sealed or a final class")
    }

    private fun item(type: SerialDescriptor, index: Int, path: String) =
        of(type.getElementDescriptor(index), null, path)

    private fun integer(range: LongRange, bounds: Bounds?, path: String): JsonObject {
        val schema = bounded("integer", "imum", bounds, path)
        if (!hasTypesRanges) return schema
        val (least, most) = (bounds?.min ?: range.first) to (bounds?.max ?: range.last)
        return schema.with("minimum" to least.coerceIn(range), "maximum" to most.coerceIn(range))
    }

    private fun bounded(type: String, keyword: String, bounds: Bounds?, path: String): JsonObject {
        val least = bounds?.min?.takeIf { it != Long.MIN_VALUE }
        val most = bounds?.max?.takeIf { it != Long.MAX_VALUE }
        val isNegativeCount = keyword != "imum" && listOfNotNull(least, most).any { it < 0 }
        if (isNegativeCount || (bounds != null && bounds.min > bounds.max)) {
            unfit(path, "has @Bounds that nothing fits", "Correct them")
        }
        return jsonOf("type" to type, "min$keyword" to least, "max$keyword" to most)
    }

    /** A schema has no place for a value's own description, so those join the enum's. */
    private fun enum(type: SerialDescriptor): JsonObject {
        val meanings = type.elementNames.mapIndexedNotNull { index, name ->
            type.getElementAnnotations(index).one<Description>()?.let { "$name: ${it.text}" }
        }
        val text = (listOfNotNull(description(type).second) + meanings).joinToString("; ").ifEmpty { null }
        return jsonOf("type" to "string", "enum" to type.elementNames.toList(), "description" to text)
    }

    private fun map(type: SerialDescriptor, path: String): JsonObject {
        val (key, value) = item(type, 0, path) to item(type, 1, path)
        return when {
            "enum" in key -> closed(key.strings("enum").associateWith { value }, emptyList())
            key == jsonOf("type" to "string") -> jsonOf("type" to "object", "additionalProperties" to value)
            else -> unfit(path, "has keys that are neither text nor an enum", "Use a list of a class")
        }
    }

    /** A property with a default may be left out. `tag` tells a sealed class's subclasses apart. */
    private fun record(type: SerialDescriptor, path: String, tag: String? = null): JsonObject {
        val properties = type.elementNames.withIndex().associate { (index, name) ->
            val notes = type.getElementAnnotations(index)
            val schema = of(type.getElementDescriptor(index), notes.one(), "$path.$name")
            val texts = listOfNotNull(notes.one<Description>()?.text, schema.stringOrNull("description"))
            name to schema.with("description" to texts.joinToString("; ").ifEmpty { null })
        }
        if (tag in properties) unfit("$path.$tag", "has the name that tells subclasses apart", "Rename it")
        val tagged = listOfNotNull(tag).associateWith { jsonOf("const" to type.serialName) }
        val required = tagged.keys + type.elementNames.filterIndexed { index, _ -> !type.isElementOptional(index) }
        return closed(tagged + properties, required).with(description(type))
    }

    private fun union(type: SerialDescriptor, path: String): JsonObject {
        val tag = type.annotations.one<JsonClassDiscriminator>()?.discriminator ?: "type"
        val variants = type.getElementDescriptor(1).elementDescriptors.map {
            val isRecord = !it.isInline && (it.kind == StructureKind.CLASS || it.kind == StructureKind.OBJECT)
            if (!isRecord) unfit(path, "has the subclass ${it.serialName}", "Use only classes and objects")
            record(it, path, tag)
        }
        if (variants.isEmpty()) unfit(path, "has no @Serializable subclass", "Add one")
        return jsonOf("anyOf" to variants, description(type))
    }

    private fun recursive(type: SerialDescriptor, path: String, describe: () -> JsonObject): JsonObject {
        if (type !in open && type !in names) {
            if (open.size == MAX_DEPTH) unfit(path.take(200), "nests over $MAX_DEPTH classes", "Flatten it")
            open += type
            val schema = describe()
            open.removeAt(open.lastIndex)
            definitions[names[type] ?: return schema] = schema
            if (open.isEmpty()) return schema // a tool's arguments must show their properties
        }
        val name = names.getOrPut(type) { "type${names.size + 1}" }
        return jsonOf("\$ref" to "#/\$defs/$name")
    }

    private fun closed(properties: Map<String, JsonObject>, required: Collection<String>) = jsonOf(
        "type" to "object",
        "properties" to properties,
        "required" to required,
        "additionalProperties" to false,
    )

    private fun description(type: SerialDescriptor) = "description" to type.annotations.one<Description>()?.text

    private inline fun <reified T> List<Annotation>.one() = filterIsInstance<T>().firstOrNull()

    private fun unfit(path: String, problem: String, remedy: String): Nothing =
        refuse("A model can't be held to $path, which $problem. $remedy.")

    companion object {
        private const val MAX_DEPTH = 30

        /** The grammar counts in doubles. */
        private const val MAX_EXACT = (1L shl 53) - 1
        private val INTEGERS = mapOf(
            "kotlin.Byte" to -0x80L..0x7F,
            "kotlin.Short" to -0x8000L..0x7FFF,
            "kotlin.Int" to -0x8000_0000L..0x7FFF_FFFF,
            "kotlin.Long" to -MAX_EXACT..MAX_EXACT,
            "kotlin.UByte" to 0L..0xFF,
            "kotlin.UShort" to 0L..0xFFFF,
            "kotlin.UInt" to 0L..0xFFFF_FFFF,
            "kotlin.ULong" to 0L..MAX_EXACT,
        )

        /** With the range of each integer's type, so that none overflows. */
        fun forGrammar(type: SerialDescriptor) = Schema(hasTypesRanges = true).whole(type)

        /** Without those ranges, which would cost tokens and tell a model nothing. */
        fun forReading(type: SerialDescriptor) = Schema(hasTypesRanges = false).whole(type)
    }
}
