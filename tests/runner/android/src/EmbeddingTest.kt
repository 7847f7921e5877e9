package tests

import qnn.llama.Model
import qnn.llama.QnnLlamaException.Kind
import java.io.File
import kotlin.test.Test
import kotlin.test.assertEquals

class EmbeddingTest {
    private val texts = python.getJSONArray("texts").let { all -> List(all.length(), all::getString) }

    private fun assertNear(name: String, values: List<Float>) {
        val expected = python.getJSONArray(name)
        assertEquals(expected.length(), values.size)
        values.forEachIndexed { at, value -> assertEquals(expected.getDouble(at).toFloat(), value, 1e-5f) }
    }

    @Test fun `embeddings are those of Python, however many are asked for`() = test {
        Model.load(File("scratch/bert")).use { embedder ->
            val embeddings = embedder.embed(List(30) { texts }.flatten()).takeLast(texts.size)
            assertNear("bert", embeddings.flatMap { it.vector.asList() })
            assertEquals(embedder.dimensions, embeddings[0].vector.size)
            assertEquals(texts.map { it.length > 100 }, embeddings.map { it.cutTokens > 0 })
            assertRefused(Kind.USAGE, "generates no text") { embedder.session() }
            assertRefused(Kind.USAGE, "no prompt") { embedder.embed(texts, promptName = "title") }
        }
        assertRefused(Kind.USAGE, "generates text") { model.embed(texts) }
    }

    @Test fun `a reranker puts the best first`() = test {
        val ranked = Model.load(File("scratch/bert ranker")).use { it.rerank(python.getString("query"), texts) }
        assertNear("bert ranker", ranked.sortedBy { it.index }.map { it.score })
        assertEquals(ranked.map { it.score }.sortedDescending(), ranked.map { it.score })
    }
}
