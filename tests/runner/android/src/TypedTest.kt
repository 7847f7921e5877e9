package tests

import docs.android.recipeFor
import kotlinx.serialization.Contextual
import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonElement
import qnn.llama.Bounds
import qnn.llama.Description
import qnn.llama.FinishReason
import qnn.llama.Options
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertTrue

/** Replies as classes. The model is random, so only the schema keeps it to what they can hold. */
class TypedTest {
    @Serializable enum class Size {
        @SerialName("s")
        SMALL,

        @Description("Big")
        LARGE,
    }

    @Serializable data class Order(
        @Description("Who") @Bounds(max = 3) val name: String,
        val size: Size?,
        val count: Byte = 1,
    )

    @Serializable @JvmInline
    value class Id(val number: UByte)

    @Serializable sealed interface Shape {
        @Serializable
        @SerialName("o")
        data object Dot : Shape

        @Serializable
        @SerialName("p")
        data class Pair(val id: Id, @Bounds(max = 1) val parts: List<Shape>) : Shape
    }

    @Serializable data class Link<T>(val item: T, val next: Link<T>? = null)

    @Serializable data class Mixed(
        val open: Map<Size, Boolean>,
        @Bounds(min = 1, max = 2) val orders: List<Order>,
        val int: Int,
        val long: Long,
        @Bounds(min = -3, max = -2) val low: Short,
    )

    @Serializable class Even(@Bounds(min = 1, max = 1) val number: Int) {
        init {
            require(number % 2 == 0) { "It is odd" }
        }
    }

    @Serializable class Unknown(@Contextual val file: File)

    @Serializable class Upside(@Bounds(min = 2, max = 1) val count: Int)

    @Serializable sealed class Clash {
        @Serializable class One(val type: String) : Clash()
    }

    private suspend inline fun <reified T> samples(count: Int) = List(count) { seed ->
        val options = Options(temperature = 2.0, seed = seed.toLong(), maxNewTokens = 230)
        model.session().use { it.chatAs<T>("", options, showSchema = false).value }
    }

    @Test fun `a class gives the reply of Python with its schema, which the model is shown`() = test {
        val session = seeing.session()
        val (order, reply) = session.chatAs<Order>("Hi", SAMPLED.copy(maxNewTokens = 90))
        assertAsPython("typed", reply)
        assertEquals(Json.decodeFromString(python.getJSONObject("typed").getString("text")), order)
        assertEquals(python.getString("typed message"), session.undo())
    }

    @Test fun `nested, nullable, optional, sealed and recursive types are all reached, and always read`() = test {
        val mixed = samples<Mixed>(16)
        val orders = mixed.flatMap { it.orders }
        assertEquals(setOf(Size.SMALL, Size.LARGE, null), orders.map { it.size }.toSet())
        assertEquals(setOf(true, false), orders.map { it.count == 1.toByte() }.toSet())
        assertEquals(
            setOf(1, 2) to setOf(-3, -2),
            mixed.map {
                it.orders.size
            }.toSet() to mixed.map { +it.low }.toSet(),
        )
        assertTrue(orders.all { it.name.codePoints().count() <= 3 } && mixed.any { it.open.isNotEmpty() })
        val shapes = samples<Shape>(16)
        assertTrue(Shape.Dot in shapes && shapes.any { it is Shape.Pair && it.parts.isNotEmpty() })
        assertTrue(samples<Link<Boolean>>(16).any { it.next != null })
        assertEquals(Size.entries.toSet(), samples<Size>(8).toSet())
    }

    @Test fun `a type that no schema describes is refused with its place`() = test {
        val session = model.session()
        assertRefused(Kind.USAGE, "Unknown.file") { session.chatAs<Unknown>("Hi") }
        assertRefused(Kind.USAGE, "free JSON") { session.chatAs<List<JsonElement>>("Hi") }
        assertRefused(Kind.USAGE, "keys") { session.chatAs<Map<Int, String>>("Hi") }
        assertRefused(Kind.USAGE, "Char") { session.chatAs<Char>("Hi") }
        assertRefused(Kind.USAGE, "Upside.count") { session.chatAs<Upside>("Hi") }
        assertRefused(Kind.USAGE, "Clash.type") { session.chatAs<Clash>("Hi") }
        assertRefused(Kind.USAGE, "regex") { session.chatAs<Size>("Hi", Options(regex = "a")) }
    }

    @Test fun `a reply that is cut off or that the class refuses throws with the reply, and is taken back`() = test {
        val session = seeing.session()
        val cut = assertRefused(Kind.DECODING, "cut off") { session.chatAs<Order>("Hi", Options(maxNewTokens = 3)) }
        assertEquals(FinishReason.LENGTH, cut.reply?.finishReason)
        val odd = assertRefused(Kind.DECODING, "It is odd") { session.chatAs<Even>("Hi") }
        assertEquals("""{"number": 1}""" to emptyList(), odd.reply?.text to session.messages())
    }

    @Test fun `the docs' class is filled within its bounds`() = test {
        val recipe = recipeFor(seeing.session(), "eggs")
        assertTrue(recipe.minutes in 1..240 && recipe.meals.size in 1..3)
    }
}
